"""One reader for each format that holds arrays."""
