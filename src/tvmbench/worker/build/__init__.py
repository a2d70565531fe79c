"""Compile a variant with TVM."""
