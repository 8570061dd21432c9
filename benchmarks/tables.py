"""Reading a folder of CSV files, beside pandas.read_csv.

    python benchmarks/tables.py FOLDER

It fills FOLDER on the first run. Each side finds the files and gives every row as an array, and may use all
the cores. The times are the best of three, without imports; --cpu gives CPU times, for a busy machine.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd

from fvcli.io.containers import close_all
from fvcli.io.read.files import Files
from fvcli.io.read.opening import open_catalog
from fvcli.io.read.options import InputOptions

# Files, rows in each, columns, and the form of a number.
SHAPES = [
    (1000, 20, 4, "%.4f"),
    (500, 500, 4, "%.4f"),
    (200, 5000, 7, "%.2f"),
    (10, 100_000, 4, "%.4f"),
    (10, 100_000, 3, "%.17g"),
    (100, 500, 128, "%d"),
]


def fill(folder: Path, files: int, rows: int, columns: int, form: str) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    header = ",".join(f"c{i}" for i in range(columns))
    for i in range(files):
        values = random.gamma(2, 20, (rows, columns))
        np.savetxt(folder / f"{i}.csv", values, form, ",", header=header, comments="")


def with_fvcli(folder: Path) -> float:
    close_all()
    catalog = open_catalog(Files(threads=os.cpu_count() or 1), [str(folder)], InputOptions())
    return sum(item.read(0, item.rows).values.sum() for item in catalog.items)


def with_pandas(folder: Path) -> float:
    return sum(pd.read_csv(path).to_numpy().sum() for path in sorted(folder.glob("*.csv")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    root = arguments.folder
    clock = time.process_time if arguments.cpu else time.perf_counter
    print("| Files | Rows | Columns | Numbers | fvcli | pandas | fvcli / pandas |\n" + "|---" * 7 + "|")
    for files, rows, columns, form in SHAPES:
        folder = root / f"{files}x{rows}x{columns}"
        if not folder.exists():
            fill(folder, files, rows, columns, form)
        seconds = {with_fvcli: [], with_pandas: []}
        totals = []
        for read in [with_fvcli, with_pandas] * 3:
            started = clock()
            totals.append(read(folder))
            seconds[read].append(clock() - started)
        np.testing.assert_allclose(totals, totals[0])
        ours, theirs = map(min, seconds.values())
        print(
            f"| {files} | {rows} | {columns} | {form} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |"
        )


if __name__ == "__main__":
    main()
