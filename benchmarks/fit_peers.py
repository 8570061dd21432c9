"""A peer's fit as a whole process: python fit_peers.py LIBRARY ROWS.npy K COVARIANCE OUTPUT.npz"""

import sys
import warnings

import numpy as np

ITERATIONS = 50
LARGE = 256  # components. From here scikit-learn is held to ITERATIONS, and below it has its default of 100.


def peer_fit(
    library: str, rows: np.ndarray, components: int, covariance: str, seed: int = 0
) -> list[np.ndarray]:
    """Weights, means, and variances (K, D) or covariances. Both peers start from k-means."""
    if library == "vlfeat":
        import vlfeat

        # The variance bound is that of VLFeat's own recognition example.
        floor = 1e-4 * float(rows.var(axis=0).max())
        return vlfeat.fit(rows, components, ITERATIONS, seed, floor=floor)
    from sklearn.mixture import GaussianMixture

    gmm = GaussianMixture(components, covariance_type=covariance, random_state=seed)
    if components >= LARGE:
        gmm.set_params(max_iter=ITERATIONS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Best performing initialization did not converge")
        gmm.fit(rows)
    spreads = gmm.covariances_
    if covariance == "spherical":
        spreads = np.repeat(spreads[:, None], rows.shape[1], axis=1)
    return [gmm.weights_, gmm.means_, spreads]


def main(library: str, rows: str, components: str, covariance: str, output: str) -> None:
    weights, means, spreads = peer_fit(library, np.load(rows), int(components), covariance)
    np.savez(
        output,
        weights=weights,
        means=means,
        **{"covariances" if covariance == "full" else "variances": spreads},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
