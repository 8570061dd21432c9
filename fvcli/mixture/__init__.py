"""A model: its families, their moments, its preprocessing and its file."""
