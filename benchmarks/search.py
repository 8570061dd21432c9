"""Time `kernel --top 10` beside faiss's exact search: python benchmarks/search.py FOLDER [CODES]

It prints Markdown, and needs 4 GB in FOLDER, where the codes stay for the next run. A vector is two real SIFT
descriptors, drawn at random and put end to end; fit-pca and reduce make the codes. int8 is timed twice, since
its shortcut needs codes whose leading values are the largest, and `fit-pca --rotate` undoes that.

Both use every core, and each time is the best of two. "Search" is from opened files to the neighbours in
memory: fvcli reads the codes as it goes, while faiss has them in its index already. "Process" is the whole
command, beside a script that loads the same file, searches with faiss and saves what it found.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import faiss
import h5py
import numpy as np

TOP = 10
QUERIES = 1000
LENGTH = 256
REPEATS = 2
SAMPLE = Path(__file__).resolve().parents[1] / "sample_data" / "descriptors.h5"
KINDS = {
    "float32": "-m pca.h5 --type float32",
    "float16": "-m pca.h5 --type float16",
    "int8": "-m pca.h5 --type int8",
    "int8-rotated": "-m rotated.h5 --type int8",
    "sign": "-m pca.h5 --type sign",
}


def fvcli(line: str) -> None:
    subprocess.run(["fvcli", *line.split(), "-q"], check=True)


def prepare(count: int) -> None:
    with h5py.File(SAMPLE) as file:
        sift = file["descriptors"][:]
    for seed, (name, rows) in enumerate([("collection", count), ("queries", QUERIES)]):
        pairs = np.random.default_rng(seed).integers(len(sift), size=(rows, 2))
        np.save(f"{name}.npy", sift[pairs].reshape(rows, LENGTH))
    fvcli(f"fit-pca collection.npy -d {LENGTH} -o pca.h5")
    fvcli(f"fit-pca collection.npy -d {LENGTH} --rotate -o rotated.h5")
    for name in ("collection", "queries"):
        for kind, options in KINDS.items():
            fvcli(f"reduce {name}.npy {options} -o {name}.{kind}.h5")
        os.remove(f"{name}.npy")


def stored(path: str, key: str = "vectors") -> np.ndarray:
    with h5py.File(path, locking=False) as file:  # as fvcli has it open
        return file[key][:]


def index_of(kind: str) -> faiss.Index | faiss.IndexBinary:
    # Its indexes that keep float16 or int8 as they are do not use BLAS, and are slower for many queries.
    index = faiss.IndexBinaryFlat(LENGTH) if kind == "sign" else faiss.IndexFlatIP(LENGTH)
    index.add(stored(f"collection.{kind}.h5"))
    return index


def faiss_process(kind: str) -> None:
    scores, indices = index_of(kind).search(stored(f"queries.{kind}.h5"), TOP)
    if kind == "sign":
        scores = 1 - 2 * scores / LENGTH
    np.savez("faiss.npz", scores=scores / 127**2 if "int8" in kind else scores, indices=indices)


def best_time(action) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)


def compare(kind: str) -> None:
    from fvcli.encode.vectors import open_vectors
    from fvcli.engine.executor import Machine
    from fvcli.io.read.files import Files
    from fvcli.search.products import Product, sides

    paths = [f"{name}.{kind}.h5" for name in ("queries", "collection")]
    machine = Machine()
    faiss.omp_set_num_threads(machine.threads)
    product = Product(*(open_vectors(Files(), path) for path in paths), machine)
    index, queries = index_of(kind), stored(paths[0])
    peer = [sys.executable, __file__, "--faiss", kind]
    times = [
        best_time(lambda: list(product.nearest(sides(QUERIES), TOP))),
        best_time(lambda: index.search(queries, TOP)),
        best_time(lambda: fvcli(f"kernel {' '.join(paths)} --top {TOP} -o found.h5")),
        best_time(lambda: subprocess.run(peer, check=True)),
    ]
    if not np.allclose(stored("found.h5", "scores"), np.load("faiss.npz")["scores"], rtol=0, atol=1e-5):
        sys.exit(f"{kind}: fvcli and faiss found different neighbours")
    cells = [
        f"{ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f}" for ours, theirs in (times[:2], times[2:])
    ]
    print(f"| {kind} |", " | ".join(cells), "|", flush=True)


def main(folder: str, count: str = "1000000") -> None:
    place = Path(folder, count)
    place.mkdir(parents=True, exist_ok=True)
    os.chdir(place)
    if not os.path.exists("queries.sign.h5"):
        prepare(int(count))
    print(f"The {TOP} nearest of {QUERIES:,} queries among {int(count):,} codes of {LENGTH} values,", end=" ")
    print(f"with faiss {faiss.__version__}:\n")
    print("| Type | Search | faiss | Ratio of the times | Process | faiss | Ratio of the times |")
    print("|---" * 7 + "|")
    for kind in KINDS:
        compare(kind)


if __name__ == "__main__":
    if sys.argv[1] == "--faiss":
        faiss_process(sys.argv[2])
    else:
        main(*sys.argv[1:])
