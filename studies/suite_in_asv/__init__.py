"""Cases as ordinary ASV benchmarks, for `studies.asv_speed`."""
