"""VLFeat through ctypes (Debian's libvlfeat1): the peer in benchmarks and the reference in tests."""

import ctypes
from ctypes import c_int, c_uint32, c_void_p
from ctypes import c_uint64 as c_size

import numpy as np

FLOAT, KMEANS_START, IMPROVED, NORMALISE_COMPONENTS = c_uint32(1), c_int(0), c_int(3), c_int(1)
library = ctypes.CDLL("libvl.so.1")
library.vl_gmm_new.restype = c_void_p


def _pointer(array: np.ndarray) -> c_void_p:
    return np.ascontiguousarray(array, np.float32).ctypes.data_as(c_void_p)


def fit(
    rows: np.ndarray, components: int, iterations: int, seed: int = 0, floor: float = 0
) -> list[np.ndarray]:
    """Weights, means and variances from a k-means start."""
    count, dims = rows.shape
    library.vl_get_rand.restype = c_void_p
    library.vl_rand_seed(c_void_p(library.vl_get_rand()), c_uint32(seed))
    gmm = c_void_p(library.vl_gmm_new(FLOAT, c_size(dims), c_size(components)))
    library.vl_gmm_set_initialization(gmm, KMEANS_START)
    library.vl_gmm_set_max_num_iterations(gmm, c_size(iterations))
    if floor:
        library.vl_gmm_set_covariance_lower_bound(gmm, ctypes.c_double(floor))
    library.vl_gmm_cluster(gmm, _pointer(rows), c_size(count))
    parameters = []
    for name in ("priors", "means", "covariances"):
        getter = getattr(library, f"vl_gmm_get_{name}")
        getter.restype = ctypes.POINTER(ctypes.c_float)
        shape = (components,) if name == "priors" else (components, dims)
        parameters.append(np.ctypeslib.as_array(getter(gmm), shape).copy())
    library.vl_gmm_delete(gmm)
    return parameters


def fisher(rows: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """vl_fisher with the Improved flag."""
    components, dims = map(c_size, means.shape)
    vector = np.empty(2 * means.size, np.float32)
    library.vl_fisher_encode(
        _pointer(vector), FLOAT, _pointer(means), dims, components, _pointer(variances), _pointer(weights),
        _pointer(rows), c_size(len(rows)), IMPROVED,
    )  # fmt: skip
    return vector


def vlad(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    """vl_vlad with nearest-mean assignments and NormalizeComponents."""
    components, dims = map(c_size, means.shape)
    nearest = ((rows[:, None] - means) ** 2).sum(axis=2).argmin(axis=1)
    vector = np.empty(means.size, np.float32)
    library.vl_vlad_encode(
        _pointer(vector), FLOAT, _pointer(means), dims, components, _pointer(rows), c_size(len(rows)),
        _pointer(np.eye(len(means))[nearest]), NORMALISE_COMPONENTS,
    )  # fmt: skip
    return vector
