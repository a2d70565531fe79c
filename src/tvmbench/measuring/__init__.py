"""Times programs, individually or in interleaved pairs."""
