"""After the vector: PCA, short codes, the kernel and the nearest items."""
