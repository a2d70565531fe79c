"""Analyze compiled code statically."""
