"""Run a compiled program on the host CPU."""
