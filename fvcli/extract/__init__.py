"""From images to descriptors. Start at extraction.py."""
