"""The ASV frontend, which tracks the cases over a history of commits."""
