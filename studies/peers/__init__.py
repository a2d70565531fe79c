"""The programs of the sensitivity study, as ordinary ASV benchmarks."""
