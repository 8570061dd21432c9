"""From images to descriptors. Start at extractor.py."""
