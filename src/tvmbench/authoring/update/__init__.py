"""Rewrites case files to match measured results, for `tvmbench check --update`."""
