"""What the machine can do at best: python baselines.py blas, or python baselines.py product VECTORS.h5"""

import sys
import time

import h5py
import numpy as np


def blas() -> float:
    """The best float32 operations a second, on all cores."""
    size = 3000
    left, right, out = np.ones((3, size, size), np.float32)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        np.matmul(left, right, out=out)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def product(path: str) -> float:
    """The seconds for V @ V.T, with V already in memory."""
    with h5py.File(path) as file:
        vectors = file["vectors"][:]
    started = time.perf_counter()
    vectors @ vectors.T
    return time.perf_counter() - started


if __name__ == "__main__":
    print({"blas": blas, "product": product}[sys.argv[1]](*sys.argv[2:]))
