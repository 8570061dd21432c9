"""Publishing files, and writing matrices and tables into them."""
