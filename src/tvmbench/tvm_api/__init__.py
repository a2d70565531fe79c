"""Adapts TVM's API so that the rest of tvmbench works on every release."""
