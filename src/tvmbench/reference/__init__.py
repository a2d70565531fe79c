"""The NumPy reference implementation that a compiled program's outputs are compared with."""
