"""Persistent data: saved results, journals, tuning records, paired logs and the cache."""
