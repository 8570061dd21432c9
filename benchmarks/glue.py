"""What a user would write in place of each command: python glue.py NAME. commands.py runs it in its folder.

Each function imports only what it needs, as a script of its own would.
"""

import sys

import h5py
import numpy as np


def read(path: str, *keys: str) -> list[np.ndarray]:
    with h5py.File(path) as file:
        return [file[key][()] for key in keys]


def write(**arrays: np.ndarray) -> None:
    with h5py.File("out.h5", "w") as file:
        file.update(arrays)


def items() -> list[np.ndarray]:
    rows, offsets = read("x.h5", "descriptors", "offsets")
    return np.split(rows, offsets[1:-1])


def mixture(path: str = "model.h5"):
    from sklearn.mixture import GaussianMixture

    parameters = [array.astype("f4") for array in read(path, "weights", "means", "variances")]
    gmm = GaussianMixture(len(parameters[0]), covariance_type="diag")
    gmm.weights_, gmm.means_, gmm.covariances_ = parameters
    gmm.precisions_cholesky_ = gmm.covariances_**-0.5
    return gmm


def fitted(rows: np.ndarray, components: int = 32):
    from sklearn.mixture import GaussianMixture

    sample = np.random.default_rng(0).permutation(len(rows))[:50_000]
    gmm = GaussianMixture(components, covariance_type="diag", reg_covar=1e-4, random_state=0)
    return gmm.fit(rows[np.sort(sample)])


def fisher_vectors(gmm) -> np.ndarray:
    from skimage.feature import fisher_vector

    return np.array([fisher_vector(rows, gmm, improved=True) for rows in items()], "f4")


def fit_gmm() -> None:
    write(means=fitted(*read("x.h5", "descriptors")).means_)


def encode() -> None:
    write(vectors=fisher_vectors(mixture()))


def evaluate() -> None:
    from sklearn.linear_model import LogisticRegressionCV

    (labels,) = read("x.h5", "labels")
    bags = items()
    for features in (
        fisher_vectors(fitted(np.concatenate(bags[::2]), 64)),
        np.array([rows.mean(axis=0) for rows in bags]),
    ):
        LogisticRegressionCV(Cs=5).fit(features[::2], labels[::2].astype(str)).predict(features[1::2])


def fit_classifier() -> None:
    from sklearn.linear_model import LogisticRegressionCV

    vectors, labels = read("vectors.h5", "vectors", "labels")
    write(coefficients=LogisticRegressionCV(Cs=5).fit(vectors, labels.astype(str)).coef_)


def fit_regressor() -> None:
    from sklearn.linear_model import RidgeCV

    write(
        coefficients=RidgeCV(np.logspace(-4, 2, 13))
        .fit(*read("vectors.h5", "vectors"), np.loadtxt("y.txt"))
        .coef_
    )


def predict() -> None:
    coefficients, intercepts = read("classifier.h5", "coefficients", "intercepts")
    np.savetxt("out.csv", fisher_vectors(mixture()) @ coefficients.T + intercepts)


def kernel() -> None:
    (vectors,) = read("vectors.h5", "vectors")
    write(kernel=vectors @ vectors.T)


def top() -> None:
    (vectors,) = read("vectors.h5", "vectors")
    write(indices=np.argsort(-(vectors @ vectors.T))[:, :10])


def fit_pca() -> None:
    from sklearn.decomposition import PCA

    write(projection=PCA(64).fit(*read("vectors.h5", "vectors")).components_)


def reduce() -> None:
    mean, projection = read("pca.h5", "mean", "projection")
    codes = (read("vectors.h5", "vectors")[0] - mean.astype("f4")) @ projection.T
    write(vectors=codes / np.linalg.norm(codes, axis=1, keepdims=True))


def assign() -> None:
    gmm = mixture()
    (rows,) = read("x.h5", "descriptors")
    posteriors = gmm.predict_proba(rows)
    write(component=posteriors.argmax(1), posterior=posteriors.max(1), log_likelihood=gmm.score_samples(rows))


def per_item() -> None:
    gmm = mixture()
    np.savetxt("out.csv", [[gmm.score_samples(x).min(), *gmm.predict_proba(x).mean(0)] for x in items()])


def mle() -> None:
    rows, offsets, labels = read("x.h5", "descriptors", "offsets", "labels")
    classes = np.repeat(np.unique(labels, return_inverse=True)[1], np.diff(offsets))
    groups = (rows[classes == number] for number in range(classes.max() + 1))
    write(estimates=np.array([(own.mean(0, "f8"), own.var(0, "f8")) for own in groups]))


def merge() -> None:
    write(vectors=np.concatenate([read(f"shard-{number}.h5", "vectors")[0] for number in range(2)]))


def sample() -> None:
    write(descriptors=mixture().sample(100_000)[0])


def divergence() -> None:
    first, second = mixture(), mixture("other.h5")
    rows = first.sample(100_000)[0]
    print((first.score_samples(rows) - second.score_samples(rows)).mean())


def plot() -> None:
    from matplotlib.figure import Figure
    from sklearn.decomposition import PCA

    figure = Figure()
    figure.subplots().scatter(*PCA(2).fit_transform(*read("vectors.h5", "vectors")).T)
    figure.savefig("out.png")


def info() -> None:
    with h5py.File("x.h5") as file:
        file.visititems(print)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
