"""Accuracy over ten seeded splits, as Markdown: python accuracy.py SIFT.h5 peers|steps

SIFT.h5 is what examples/images/dense_sift.py writes. Files are written to the current folder.
"""

import csv
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import peers
from sklearn.decomposition import PCA
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from speed import row, table
from threadpoolctl import threadpool_limits
from timing import timed

from fvcli.core.classifier import fit_logistic, kernel_features

sys.path.append(str(Path(__file__).parents[1] / "examples" / "images"))
from split import training_half

SPLITS, SAMPLE = 10, 100_000
BASE = "--root --pca 80"
STEPS = {
    "the score U": (BASE, "--preset score --pool mean"),
    "+ closed-form information": (BASE, "--preset plain"),
    "+ L2": (BASE, "--power 1"),
    "+ signed square root, no L2": (BASE, "--norm none"),
    "**both: the default vector**": (BASE, ""),
    "`--preset vlad`": (BASE, "--preset vlad"),
    "`--pyramid 1x1,3x1`": (BASE, "--pyramid 1x1,3x1"),
    "`--positions`": (f"{BASE} --positions", ""),
    "no `--pca`": ("--root", ""),
    "no `--root`": ("--pca 80", ""),
    "neither": ("", ""),
    **{f"`-k {k}`": (f"{BASE} -k {k}", "") for k in (16, 32, 128, 256)},
    **{f"`--floor {floor}`": (f"{BASE} --floor {floor}", "") for floor in (1e-6, 0.01, 0.1, 0.5)},
    **{f"`--tol {tol}`": (f"{BASE} --tol {tol}", "") for tol in (0.05, 0.0005)},
    "`--max-iter 0`: the start alone": (f"{BASE} --max-iter 0", ""),
    "`--restarts 4`": (f"{BASE} --restarts 4", ""),
}


def spread(values: list[float] | np.ndarray, sign: str = "") -> str:
    """The mean and its standard error, in percent."""
    return f"{100 * np.mean(values):{sign}.1f} ± {100 * np.std(values, ddof=1) / np.sqrt(len(values)):.1f}"


def write_split(names: np.ndarray, training: np.ndarray) -> None:
    Path("train.txt").write_text("\n".join(names[training]))
    Path("test.txt").write_text("\n".join(names[~training]))


def with_fvcli(sift: str, labels: np.ndarray, training: np.ndarray, seed: int) -> float:
    timed(f"fvcli fit-gmm {sift} --select @train.txt {BASE} --sample {SAMPLE} --seed {seed} -o model.h5 -q")
    timed(f"fvcli encode {sift} -m model.h5 -o vectors.h5 -q")
    timed("fvcli fit-classifier vectors.h5 --select @train.txt -o classifier.h5 -q")
    printed = timed("fvcli predict vectors.h5 --select @test.txt -m classifier.h5 -q").printed
    return np.mean([line["label"] for line in csv.DictReader(printed.splitlines())] == labels[~training])


def with_svm(vectors: np.ndarray, labels: np.ndarray, training: np.ndarray) -> float:
    """One-against-the-rest linear SVMs with C = 10, as in VLFeat's recognition example."""
    kernel = vectors @ vectors[training].T
    svm = OneVsRestClassifier(SVC(C=10, kernel="precomputed")).fit(kernel[training], labels[training])
    return svm.score(kernel[~training], labels[~training])


def with_peer(library: str, sift: str, labels: np.ndarray, training: np.ndarray, seed: int) -> float:
    with h5py.File(sift) as file:
        rows, offsets = file["descriptors"][:], file["offsets"][:]
    allowed = np.flatnonzero(np.repeat(training, np.diff(offsets)))
    sample = peers.root(rows[np.random.default_rng(seed).choice(allowed, SAMPLE, replace=False)])
    pca = PCA(80).fit(sample)
    # In float32, scikit-learn's variances cancel on the flat patches and its fit fails.
    reduced = pca.transform(sample).astype(np.float32 if library == "vlfeat" else np.float64)
    vector_of = peers.encoder(library, peers.fitted(library, reduced, 64, seed))
    vectors = np.stack([vector_of(pca.transform(peers.root(item))) for item in np.split(rows, offsets[1:-1])])
    return with_svm(vectors, labels, training)


def against_peers(sift: str, names: np.ndarray, labels: np.ndarray) -> None:
    titles = ["fvcli", "VLFeat", "scikit-learn and scikit-image"]
    accuracies, seconds, same_svm = np.zeros((3, SPLITS)), np.zeros((3, SPLITS)), []
    for seed in range(SPLITS):
        training = training_half(labels, seed)
        write_split(names, training)
        for i, library in enumerate([None, "vlfeat", "sklearn"]):
            started, given = time.perf_counter(), (sift, labels, training, seed)
            accuracies[i, seed] = with_peer(library, *given) if library else with_fvcli(*given)
            seconds[i, seed] = time.perf_counter() - started
        with h5py.File("vectors.h5") as file:
            same_svm.append(with_svm(file["vectors"][:], labels, training))
        print(seed, accuracies[:, seed], same_svm[-1], seconds[:, seed], file=sys.stderr)
    table("Pipeline", "Accuracy, %", "Less fvcli's, split by split", "Seconds a split")
    for title, own, times in zip(titles, accuracies, seconds, strict=True):
        row(
            title,
            spread(own),
            spread(own - accuracies[0], "+") if title != "fvcli" else "",
            f"{np.median(times):.0f}",
        )
    row("fvcli's vectors, the peers' SVM", spread(same_svm), spread(same_svm - accuracies[0], "+"), "")


def each_step(sift: str, names: np.ndarray, labels: np.ndarray) -> None:
    """One mixture for each line, from the first split's training images; it never sees a label."""
    threadpool_limits(1)  # as in fit-classifier: NumPy's and SciPy's BLAS threads fight over small products
    write_split(names, training_half(labels, 0))
    targets, results = np.unique(labels, return_inverse=True)[1], {}
    for title, (fitting, encoding) in STEPS.items():
        timed(f"fvcli fit-gmm {sift} --select @train.txt --sample {SAMPLE} {fitting} -o model.h5 -q")
        timed(f"fvcli encode {sift} -m model.h5 {encoding} -o vectors.h5 -q")
        timed("fvcli kernel vectors.h5 --precision double -o kernel.npy -q")
        kernel, results[title] = np.load("kernel.npy"), np.zeros(SPLITS)
        for seed in range(SPLITS):
            training = training_half(labels, seed)
            features, lengths = kernel_features(kernel[training][:, training])
            tests = kernel[~training][:, training] @ features / lengths
            coefficients, intercepts, _ = fit_logistic(features, targets[training], None, 0, lambda _: None)
            results[title][seed] = np.mean(
                (tests @ coefficients.T + intercepts).argmax(axis=1) == targets[~training]
            )
        print(title, spread(results[title]), file=sys.stderr)
    table("Choice", "Accuracy, %", "Less the default's, split by split")
    default = results["**both: the default vector**"]
    for title, own in results.items():
        row(title, spread(own), "" if own is default else spread(own - default, "+"))


if __name__ == "__main__":
    with h5py.File(sys.argv[1]) as sift_file:
        known = sift_file["names"].asstr()[:], sift_file["labels"].asstr()[:]
    {"peers": against_peers, "steps": each_step}[sys.argv[2]](sys.argv[1], *known)
