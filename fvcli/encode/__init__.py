"""From descriptors to vectors. Start at recipe.py, which says what a vector is."""
