"""Computes statuses, verdicts and causes from results and samples. It starts no process."""
