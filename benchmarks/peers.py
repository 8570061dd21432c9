"""What people run today to encode, each as a whole process. races.py starts it."""

import argparse
import os
import sys
import time
from collections.abc import Callable

import h5py
import numpy as np

BATCH_ROWS = 4096  # the dense encoder takes short items several at a time

Model = dict[str, np.ndarray]  # as workloads.py saves it
Encoder = Callable[[np.ndarray], np.ndarray]  # from items (B, N, D) to their vectors (B, length)


def dense(model: Model) -> Encoder:
    """Two matrix products and a softmax, compiled by jax.jit with the preprocessing and the finish."""
    import jax
    import jax.numpy as jnp

    weights, means, variances = model["weights"], model["means"], model["variances"]
    deviations = np.sqrt(variances)
    coefficients = np.hstack([means / variances, -0.5 / variances]).T / model["temperature"]
    constants = np.log(weights) - (np.log(variances) + means**2 / variances).sum(1) / (
        2 * model["temperature"]
    )
    roots = np.sqrt(weights)[:, None]

    def vector(rows: jax.Array) -> jax.Array:
        x = preprocess(jnp, model, rows)
        terms = jnp.hstack([x, x * x])
        posteriors = jax.nn.softmax(terms @ coefficients + constants)
        mass = posteriors.sum(0)[:, None]
        first, second = jnp.hsplit(posteriors.T @ terms, 2)
        by_weights = mass / roots - len(x) * roots
        by_means = (first - mass * means) / (deviations * roots)
        by_variances = ((second - 2 * means * first + mass * means**2) / variances - mass) / (2**0.5 * roots)
        parts = [jnp.sign(part) * jnp.sqrt(jnp.abs(part)) for part in (by_weights, by_means, by_variances)]
        if share := float(model["mean_share"]):
            direction = (x.mean(0) - model["mean_centre"]) * model["mean_scales"]
            length = jnp.sqrt(sum((part * part).sum() for part in parts) * share / (1 - share))
            parts[1] += roots * direction * (length / jnp.linalg.norm(direction))
        joined = jnp.concatenate([part.ravel() for part in parts])
        return joined / jnp.linalg.norm(joined)

    return jax.jit(jax.vmap(vector))


def scikit_image(model: Model) -> Encoder:
    from skimage.feature import fisher_vector
    from sklearn.mixture import GaussianMixture

    gmm = GaussianMixture(len(model["weights"]), covariance_type="diag")
    gmm.weights_ = model["weights"]
    gmm.means_ = model["means"]
    gmm.covariances_ = model["variances"]
    gmm.precisions_cholesky_ = model["variances"] ** -0.5
    return lambda items: fisher_vector(preprocess(np, model, items[0]), gmm, improved=True)[None]


def vl_fisher(model: Model) -> Encoder:
    import vlfeat

    mixture = [model[name] for name in ("weights", "means", "variances")]
    return lambda items: vlfeat.fisher(preprocess(np, model, items[0]), *mixture)[None]


ENCODERS = {"jax": dense, "skimage": scikit_image, "vlfeat": vl_fisher}


def preprocess(library, model: Model, rows):
    """In float32, every peer's faster type. A model with a projection also takes the root."""
    rows = rows.astype(np.float32, copy=False)
    if "projection" not in model:
        return rows
    return library.sqrt(rows / library.maximum(rows.sum(axis=1, keepdims=True), 1)) @ model["projection"]


def encode(library: str, descriptors: str, model: str, output: str, part: int, parts: int) -> float:
    """Write the vectors of one of `parts` equal shares of the items. Returns the seconds after compiling."""
    with np.load(model) as arrays:
        vectors_of = ENCODERS[library]({name: array.astype(np.float32) for name, array in arrays.items()})
    with h5py.File(descriptors) as file, h5py.File(output, "w") as result:
        rows = file["descriptors"]
        length = int(file["offsets"][1])  # of every item
        count = len(rows) // length // parts
        # A batch divides the share evenly, or its last one would be compiled anew.
        most = max(BATCH_ROWS // length, 1) if library == "jax" else 1
        batch = max(size for size in range(1, most + 1) if count % size == 0)

        def start(item: int) -> np.ndarray:
            first = (part * count + item) * length
            return vectors_of(rows[first : first + batch * length].reshape(batch, length, -1))

        running = start(0)
        vectors = result.create_dataset("vectors", (count, np.asarray(running).shape[1]), np.float32)
        started = time.perf_counter()
        for item in range(0, count, batch):
            done = running
            if item + batch < count:
                running = start(item + batch)  # JAX computes it while the last is written
            vectors[item : item + batch] = np.asarray(done)
    return (time.perf_counter() - started) * count / max(count - batch, 1)  # the first batch came before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=ENCODERS)
    for name in ("descriptors", "model", "output"):
        parser.add_argument(name)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    parser.add_argument("--core", type=int, help="keep to this one core")
    arguments = vars(parser.parse_args())
    if (core := arguments.pop("core")) is not None:
        os.sched_setaffinity(0, {core})
    sys.stdout.write(f"{encode(**arguments)}\n")  # in one write, since two processes share the pipe
