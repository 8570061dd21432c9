"""Each command's work as one function, which takes a Job."""
