"""Files. formats/ parses them, read/ finds the items in them, and write/ publishes results."""
