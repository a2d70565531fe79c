"""Generates and checks random graphs, for `tvmbench fuzz`."""
