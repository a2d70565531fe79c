"""Runs the code of a bug report, and records the programs that it passes to TVM."""
