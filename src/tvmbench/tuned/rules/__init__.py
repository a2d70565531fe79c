"""Schedule rules, which transform the loops of each kernel."""
