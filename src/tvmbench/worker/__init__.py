"""The code that runs inside worker processes."""
