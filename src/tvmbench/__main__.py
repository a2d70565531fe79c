"""`python -m tvmbench`."""

from tvmbench.cli import app

app(prog_name="tvmbench")
