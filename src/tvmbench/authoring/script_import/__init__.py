"""Converts bug reports and scripts into cases, for `tvmbench import`."""
