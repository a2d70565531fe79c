"""The benchmarks that ASV discovers."""
