"""Publishing results, in each format. Start at publish.py."""
