"""Describes the processors that tvmbench runs on."""
