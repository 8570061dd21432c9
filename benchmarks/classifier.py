"""Time training: python benchmarks/classifier.py FOLDER [times] [memory] [survival] [--size ITEMSxLENGTH]

It prints Markdown, and needs 5 GB in FOLDER.

`times` and `memory` set fit-classifier beside its kernel and LIBLINEAR. A class is one of ten photographs,
upright or on its side. An item is 100 of its dense SIFT descriptors from one band, and the test items come
from the bands in between.

`survival` sets Cox and ridge regression beside a classifier of two classes, on synthetic vectors of --size.
They stay in FOLDER for the next run, and `prepare` only writes them.
"""

import argparse
import csv
import itertools
import os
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
FACTORS = 256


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


def prepare(size: str) -> None:
    """Vectors with a falling spectrum, as Fisher vectors have. Ten of its directions set the hazard.

    Times are whole months, so most of them tie, and about half are censored. A patient has two slides.
    """
    if Path(f"{size}.csv").exists():
        return
    count, length = map(int, size.split("x"))
    random = np.random.default_rng(0)
    patients = np.arange(count) // 2
    own = random.normal(size=(count, FACTORS))
    factors = own[patients]
    axes = random.standard_normal((FACTORS, length), np.float32)
    scaled = (factors / np.sqrt(np.arange(1, FACTORS + 1))).astype(np.float32)
    vectors = np.lib.format.open_memmap(f"{size}.npy", "w+", np.float32, (count, length))
    for start in range(0, count, 500):
        piece = scaled[start : start + 500] @ axes
        piece += 2 * random.standard_normal(piece.shape, np.float32)
        vectors[start : start + 500] = piece / np.linalg.norm(piece, axis=1, keepdims=True)
    risks = factors[:, ::8][:, :10].sum(axis=1) / np.sqrt(10)
    deaths = 36 * random.exponential(size=count)[patients] * np.exp(-risks)
    ends = random.uniform(0, 72, count)[patients]
    columns = {
        "name": [f"{size}/{item}" for item in range(count)],
        "case_id": patients,
        "months": np.ceil(np.minimum(deaths, ends)),
        "died": (deaths <= ends).astype(int),
        "log_months": np.log(deaths),
        "early": (deaths < np.median(deaths)).astype(int),
    }
    with open(f"{size}.csv", "w") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def survival(size: str) -> None:
    prepare(size)
    study = f"{size}.npy --labels {size}.csv -o out.h5 --label-column"
    lines = {
        "a classifier": f"fvcli fit-classifier {study} early",
        "Cox regression": f"fvcli fit-regressor {study} months --event-column died",
        "ridge regression": f"fvcli fit-regressor {study} log_months",
    }
    seconds = {title: timed(line, warm=f"{size}.npy").seconds for title, line in lines.items()}
    table(f"{size}, with cross-validation", "Seconds", "Times the classifier")
    for title, own in seconds.items():
        row(title, f"{own:.1f}", f"{own / seconds['a classifier']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["memory", "times", "survival"])
    parser.add_argument("--size", default="10000x32768")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    for part in (prepare, survival):
        if part.__name__ in arguments.parts:
            part(arguments.size)
    for part in (memory, times):  # a child's peak starts from its parent's, which LIBLINEAR swells
        if part.__name__ in arguments.parts:
            part()
