"""Time fit-classifier beside its kernel and LIBLINEAR: python benchmarks/classifier.py FOLDER [times|memory]

It prints Markdown, and needs 5 GB in FOLDER. A class is one of ten photographs, upright or on its side. An
item is 100 of its dense SIFT descriptors from one band, and the test items come from the bands in between.
"""

import csv
import itertools
import os
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from plain_sift import describe_level
from skimage import color, data, util
from sklearn.svm import LinearSVC
from timing import row, table, timed
from workloads import PHOTOGRAPHS

ITEM_ROWS, BANDS = 100, 16


def write_vectors(name: str, count: int, parity: int) -> None:
    """`count` vectors of 33,024 values, from the even bands or from the odd ones."""
    random = np.random.default_rng(parity)
    items = []
    labels = []
    for photograph, turns in itertools.product(PHOTOGRAPHS[:10], (0, 1)):
        image = util.img_as_float32(getattr(data, photograph)())
        grey = np.rot90(color.rgb2gray(image) if image.ndim == 3 else image, turns)
        bands = np.array_split(describe_level(255 * grey, cell=4, step=4).descriptors, BANDS)[parity::2]
        for band in random.integers(len(bands), size=count // 20):
            items.append(random.choice(bands[band], ITEM_ROWS))
            labels.append(f"{photograph}-{turns}")
    with h5py.File("items.h5", "w") as file:
        file.update({"descriptors": np.stack(items), "labels": labels})
    if not Path("model.h5").exists():
        timed("fvcli fit-gmm items.h5 -k 256 --root --pca 64 --sample 100000 -o model.h5 -q")
    timed(f"fvcli encode items.h5 -m model.h5 -o {name} -q")


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    with h5py.File(name) as file:
        return file["vectors"][:], file["labels"].asstr()[:]


def times() -> None:
    write_vectors("train.h5", 5000, parity=0)
    write_vectors("test.h5", 1000, parity=1)
    kernel = timed("fvcli kernel train.h5 -o kernel.h5 -q", warm="train.h5")
    ours = timed("fvcli fit-classifier train.h5 -o classifier.h5 -q", warm="train.h5")
    predictions = csv.DictReader(timed("fvcli predict test.h5 -m classifier.h5 -q").printed.splitlines())
    tests, truth = load("test.h5")
    right = np.mean([line["label"] for line in predictions] == truth)
    training = load("train.h5")
    started = time.perf_counter()
    svm = LinearSVC(C=10, dual=True, tol=0.1).fit(*training)  # LIBLINEAR's own default solver and tolerance
    theirs = time.perf_counter() - started
    table("5,000 vectors", "Seconds", "Times the kernel", "Held-out accuracy")
    for title, seconds, accuracy in [
        ("`fvcli kernel`", kernel.seconds, ""),
        ("`fvcli fit-classifier`, with cross-validation", ours.seconds, f"{right:.1%}"),
        ("LIBLINEAR's SVM at C = 10 alone, from memory", theirs, f"{svm.score(tests, truth):.1%}"),
    ]:
        row(title, f"{seconds:.1f}", f"{seconds / kernel.seconds:.1f}", accuracy)


def memory() -> None:
    write_vectors("large.h5", 20_000, parity=0)
    run = timed("fvcli fit-classifier large.h5 -C 100 -o classifier.h5 -q")
    print(f"\nWith 20,000 vectors and `-C 100`, its peak is {run.megabytes:.0f} MB.")


if __name__ == "__main__":
    folder, *chosen = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for part in (memory, times):  # a child's peak starts from its parent's, which LIBLINEAR swells
        if part.__name__ in chosen or not chosen:
            part()
