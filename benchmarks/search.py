"""Time `kernel --top 10` beside faiss's exact search: python benchmarks/search.py FOLDER [CODES]

It prints Markdown, and needs 4 GB in FOLDER. A vector is two real SIFT descriptors, drawn at random and put
end to end; fit-pca and reduce make the codes. faiss takes the same codes as .npy. fvcli's time is its whole
process, from reading the file to writing the result. faiss's is the search alone, in an index that is
already in memory. Both use every core, and each time is the best of two.
"""

import os
import sys
import time
from pathlib import Path

import faiss
import h5py
import numpy as np
from timing import OUTPUT, Run, timed

from fvcli.engine.limits import default_threads

SAMPLE = Path(__file__).resolve().parents[1] / "sample_data" / "descriptors.h5"
QUERIES = 1000
LENGTH = 256
TOP = 10
REPEATS = 2


def save_vectors(path: str, count: int, seed: int) -> None:
    with h5py.File(SAMPLE) as file:
        sift = file["descriptors"][:]
    pairs = np.random.default_rng(seed).integers(len(sift), size=(count, 2))
    np.save(path, sift[pairs].reshape(count, LENGTH))


def stored(path: str, key: str) -> np.ndarray:
    with h5py.File(path) as file:
        return file[key][:]


def by_faiss(queries: np.ndarray, codes: np.ndarray) -> tuple[float, np.ndarray]:
    """The seconds, and the scores (queries, TOP) on fvcli's scale."""
    signs = codes.dtype == np.uint8
    # Its indexes that keep float16 or int8 as they are do not use BLAS, and are slower for many queries.
    index = faiss.IndexBinaryFlat(LENGTH) if signs else faiss.IndexFlatIP(LENGTH)
    index.add(codes)
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        scores, _ = index.search(queries, TOP)
        times.append(time.perf_counter() - started)
    if signs:
        return min(times), 1 - 2 * scores / LENGTH
    return min(times), scores / 127**2 if codes.dtype == np.int8 else scores


def compare(type: str) -> Run:
    """Prints the row of this type, and returns the run of reduce."""
    timed(f"fvcli reduce queries.npy -m pca.h5 --type {type} -q -o queries.h5")
    reducing = timed(f"fvcli reduce collection.npy -m pca.h5 --type {type} -q -o codes.h5")
    line = f"fvcli kernel queries.h5 codes.h5 --top {TOP} -q -o {OUTPUT}"
    ours = min(timed(line, warm="codes.h5") for _ in range(REPEATS))
    codes = stored("codes.h5", "vectors")
    seconds, scores = by_faiss(stored("queries.h5", "vectors"), codes)
    if not np.allclose(stored(OUTPUT, "scores"), scores, rtol=0, atol=1e-5):
        sys.exit(f"{type}: fvcli and faiss found different neighbours")
    peer = "IndexBinaryFlat" if type == "sign" else "IndexFlatIP"
    cells = [
        f"`{type}`",
        codes[0].nbytes,
        f"{ours.seconds:.2f} s",  # not its peak, which starts from that of this process and its index
        f"{seconds:.2f} s, `{peer}`",
        f"{ours.seconds / seconds:.2f}",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return reducing


def main(folder: str, count: str = "1000000") -> None:
    faiss.omp_set_num_threads(default_threads())  # as many as fvcli takes, whatever OMP_NUM_THREADS says
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    save_vectors("collection.npy", int(count), seed=0)
    save_vectors("queries.npy", QUERIES, seed=1)
    fitting = timed(f"fvcli fit-pca collection.npy -d {LENGTH} --rotate -q -o pca.h5")
    print(f"The {TOP} nearest of {QUERIES:,} queries among {int(count):,} codes of {LENGTH} values,", end=" ")
    print(f"with faiss {faiss.__version__} and {faiss.omp_get_max_threads()} threads:\n")
    print("| Type | Bytes | fvcli, whole process | faiss, search alone | Ratio of the times |")
    print("|---|---|---|---|---|")
    reducing = max(compare(type) for type in ("float32", "float16", "int8", "sign"))
    print(f"\nfit-pca took {fitting.seconds:.1f} s, and reduce at most {reducing.seconds:.1f} s.")
    for name in ("collection.npy", "queries.npy", "pca.h5", "queries.h5", "codes.h5", OUTPUT):
        os.remove(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
