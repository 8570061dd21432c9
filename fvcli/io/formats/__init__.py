"""A reader for each format that holds arrays. io/containers.py lists them."""
