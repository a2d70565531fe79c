"""The benchmarks of `asv.cuda.json`."""
