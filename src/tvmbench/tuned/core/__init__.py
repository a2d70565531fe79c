"""Target descriptions, IR analyses and pass helpers that the rewrites and rules share."""
