"""Interprets a TIR function in NumPy, independently of TVM."""
