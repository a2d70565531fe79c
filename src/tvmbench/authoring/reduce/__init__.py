"""Reduces a failure or a regression to a minimal case, for `tvmbench reduce`."""
