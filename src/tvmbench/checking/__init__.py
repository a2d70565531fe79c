"""Compiles, runs and checks the variants of a case."""
