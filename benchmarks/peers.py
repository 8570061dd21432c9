"""What people run today, each as a whole process: python peers.py JOB LIBRARY ARGUMENTS..."""

import sys
import time
import warnings
from collections.abc import Callable

import h5py
import numpy as np

ITERATIONS = 50
Parameters = list[np.ndarray]  # weights, means, variances


def fitted(library: str, rows: np.ndarray, components: int, seed: int = 0) -> Parameters:
    if library == "vlfeat":
        import vlfeat

        # The variance bound is that of VLFeat's own recognition example.
        return vlfeat.fit(rows, components, ITERATIONS, seed, floor=1e-4 * float(rows.var(axis=0).max()))
    from sklearn.mixture import GaussianMixture

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Best performing initialization did not converge")
        gmm = GaussianMixture(components, covariance_type="diag", max_iter=ITERATIONS, random_state=seed).fit(
            rows
        )
    return [gmm.weights_, gmm.means_, gmm.covariances_]


def encoder(library: str, parameters: Parameters) -> Callable[[np.ndarray], np.ndarray]:
    """Both work in float32, their faster type."""
    weights, means, variances = (array.astype(np.float32) for array in parameters)
    if library == "vlfeat":
        import vlfeat

        return lambda rows: vlfeat.fisher(rows, weights, means, variances)
    from skimage.feature import fisher_vector
    from sklearn.mixture import GaussianMixture

    gmm = GaussianMixture(len(weights), covariance_type="diag")
    gmm.weights_, gmm.means_, gmm.covariances_, gmm.precisions_cholesky_ = (
        weights,
        means,
        variances,
        variances**-0.5,
    )
    return lambda rows: fisher_vector(rows, gmm, improved=True)


def root(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return np.sqrt(rows / np.maximum(rows.sum(axis=1, keepdims=True), 1))


def fit(library: str, rows: str, output: str) -> None:
    weights, means, variances = fitted(library, np.load(rows), 256)
    np.savez(output, weights=weights, means=means, variances=variances)


def encode(library: str, descriptors: str, model: str, output: str) -> None:
    with h5py.File(model) as file:
        vector_of = encoder(library, [file[name][:] for name in ("weights", "means", "variances")])
        axes = file["pca_projection"][:].T.astype(np.float32) if "pca_projection" in file else None
    with h5py.File(descriptors) as file, h5py.File(output, "w") as result:
        rows, offsets, vectors = file["descriptors"], file["offsets"][:], None
        for i in range(len(offsets) - 1):
            item = rows[offsets[i] : offsets[i + 1]]
            vector = vector_of(item.astype(np.float32, copy=False) if axes is None else root(item) @ axes)
            vectors = vectors or result.create_dataset("vectors", (len(offsets) - 1, len(vector)), np.float32)
            vectors[i] = vector


def product(_library: str, path: str) -> None:
    """Prints the seconds for V @ V.T, with V already in memory."""
    with h5py.File(path) as file:
        vectors = file["vectors"][:]
    started = time.perf_counter()
    vectors @ vectors.T
    print(time.perf_counter() - started)


def blas(_library: str) -> None:
    """Prints the best float32 operations a second."""
    left, right, out = np.ones((3, 4000, 4000), np.float32)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        np.matmul(left, right, out=out)
        seconds.append(time.perf_counter() - started)
    print(2 * 4000**3 / min(seconds))


if __name__ == "__main__":
    {"fit": fit, "encode": encode, "product": product, "blas": blas}[sys.argv[1]](*sys.argv[2:])
