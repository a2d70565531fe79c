"""Loads case files from TOML into `Case` objects."""
