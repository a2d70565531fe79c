"""Benchmarks of tvmbench itself. Run them from the repository root, on an idle machine."""
