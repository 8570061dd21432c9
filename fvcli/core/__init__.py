"""The mathematics, on NumPy arrays, with no I/O."""
