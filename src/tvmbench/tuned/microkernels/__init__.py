"""Vector code that is written directly in TIR."""
