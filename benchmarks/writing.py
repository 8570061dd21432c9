"""How fast results are written, beside the plainest way to write the same bytes.

python benchmarks/writing.py FOLDER [--threads N] [--images 4000] [--items 100000] [--only PART...]

The inputs are made in FOLDER on the first run. Its disk is the one that is measured.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from timing import row, table, timed

from fvcli.io.write.matrices import Sheet, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes

TOKENS, DIMS, COMPONENTS = 256, 384, 64
PIECE_BYTES = 1 << 22
random = np.random.default_rng(0)


def seconds(work, *arguments) -> float:
    for path in Path().glob("out.*"):
        path.unlink()
    os.sync()
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def compare(what: str, ours: float, peer: str, theirs: float) -> None:
    row(what, f"{ours:.2f} s", peer, f"{theirs:.2f} s", f"{theirs / ours:.2f}")


def prepared(name: str, items: int, rows: int, dims: int, components: int) -> str:
    """The arguments for some descriptors and a mixture that fits them."""
    stem = f"{name}-{items}"
    if not os.path.exists(f"{stem}.npz"):
        means = random.standard_normal((components, dims), "f4")
        stored = np.lib.format.open_memmap(f"{stem}.npy", "w+", "f4", (items, rows, dims))
        for part in np.array_split(stored, max(stored.nbytes // PIECE_BYTES, 1)):
            part[:] = means[random.integers(components, size=part.shape[:2])]
            part += random.standard_normal(part.shape, "f4")
        weights = np.full(components, 1 / components)
        np.savez(f"{stem}.npz", weights=weights, means=means, variances=np.ones_like(means))
    return f"{stem}.npy --layout BND -m {stem}.npz -q"


def command(line: str) -> float:
    for path in Path().glob("out.*"):
        path.unlink()
    return timed(f"fvcli {line}", warm=line.split()[1]).seconds


def plain_write(size: int, threads: int) -> None:
    """pwrite from every thread, and then fsync, as an output needs."""
    data = random.bytes(PIECE_BYTES)
    with open("out.bin", "wb") as file:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda start: os.pwrite(file.fileno(), data, start), range(0, size, PIECE_BYTES)))
        os.fsync(file.fileno())


def write_rows(format: str, piece: np.ndarray, pieces: int, threads: int) -> None:
    names = [f"db/{i}.jpg" for i in range(len(piece) * pieces)]
    datasets = {"names": names, "counts": np.ones(len(names), np.int64)}
    sheet = Sheet(attributes("vectors", "", {}), piece.shape[1], piece.dtype, datasets)
    export(Output(f"out.{format}", format, kind="vectors", threads=threads), sheet, [piece] * pieces)


def matrices(given: argparse.Namespace) -> None:
    piece = random.standard_normal((20, 2 * COMPONENTS * DIMS), "f4")
    pieces = given.images // len(piece)
    peer = f"pwrite on {given.threads} threads"
    plain = seconds(plain_write, pieces * piece.nbytes, given.threads)
    size = f"{pieces * piece.nbytes >> 20} MB"
    compare(f"the writer alone, {size}", seconds(write_rows, "h5", piece, pieces, given.threads), peer, plain)
    tokens = prepared("tokens", given.images, TOKENS, DIMS, COMPONENTS)
    whole = command(f"encode {tokens} --threads {given.threads} -o out.h5")
    compare(f"encode of {given.images} images of tokens", whole, peer, plain)


def hloc(given: argparse.Namespace) -> None:
    rows = random.standard_normal((given.items, 64), "f4")

    def with_h5py() -> None:
        with h5py.File("out.h5", "w") as file:
            for i, vector in enumerate(rows):
                file.create_group(f"db/{i}.jpg").create_dataset("global_descriptor", data=vector)

    ours = seconds(write_rows, "hloc", rows, 1, given.threads)
    compare(f"{given.items} items as hloc", ours, "h5py, with no attributes", seconds(with_h5py))


def text(given: argparse.Namespace) -> None:
    rows = random.standard_normal((given.items // 100, 4096), "f4")
    ours = seconds(write_rows, "csv", rows, 1, given.threads)
    compare(f"{rows.size} values as CSV", ours, "pandas", seconds(pd.DataFrame(rows).to_csv, "out.csv"))
    assign = f"assign {prepared('sift', given.items // 100, 1000, 64, 256)} --threads {given.threads}"
    ours, binary = (command(f"{assign} -o out.{format}") for format in ("csv", "h5"))
    compare(f"assign of {10 * given.items} rows, to CSV", ours, "the same to HDF5", binary)


PARTS = {"matrices": matrices, "hloc": hloc, "text": text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    os.makedirs(given.folder, exist_ok=True)
    os.chdir(given.folder)
    table("Work", "fvcli", "Peer", "Its time", "Peer over fvcli")
    for part in given.only:
        PARTS[part](given)


if __name__ == "__main__":
    main()
