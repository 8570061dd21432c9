"""Plans of blocks, who runs them and within what limits, and the Job."""
