"""Speed and memory beside the peers, as Markdown: python speed.py FOLDER [--only GROUP,...]

It first fills FOLDER as workloads.py does. When the groups sift, short and deep have all run, it redraws the
chart in docs/.
"""

import argparse
import json
import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path

import h5py
import numpy as np
from loopback import Loopback
from races import CORES, PEERS, Job, outputs, race, run_fvcli
from timing import OUTPUT, Run, median, row, script, table, timed

CHART = Path(__file__).resolve().parents[1] / "docs" / "speed.svg"
SIFT = Job("8M SIFT rows in items of 5,000", "sift64.h5", "sift64")
ROOT_SIFT = Job("8M uint8 rows, `--root --pca 80`", "sift_uint8.h5", "root", dense_does=4)
ITEMS_OF_200 = Job("2M SIFT rows in items of 200", "items_of_200.h5", "sift64")
ITEMS_OF_20 = Job("400,000 SIFT rows in items of 20", "items_of_20.h5", "sift64")
DINO = Job("9,600 images of 256 DINOv2 tokens, D = 384", "dino.h5", "dino", peers=("jax",), dense_does=2)
RESNET = Job("2,880 ResNet maps of 7 x 7, D = 2,048", "resnet.h5", "resnet", peers=("jax",))
HARD_DINO = Job("the DINOv2 tokens, `--preset improved`", "dino.h5", "dino", "improved", dense_does=2)

speedups: dict[str, float] = {}  # for the chart


def races(*jobs: Job) -> list[Run]:
    """Prints their table, and returns fvcli's runs."""
    table("encode", "fvcli", *PEERS.values(), "Times the fastest peer")
    runs = []
    for job in jobs:
        ours, theirs = race(job)
        ratio = min(theirs.values()) / ours.seconds
        row(
            job.title,
            ours,
            *(f"{theirs[peer]:.1f} s" if peer in theirs else "" for peer in PEERS),
            f"{ratio:.1f}",
        )
        speedups[job.title.replace("`", "")] = ratio
        runs.append(ours)
    return runs


@cache
def blas_rate() -> float:
    return float(timed(f"{script('baselines.py')} blas").printed)


def share_of_blas(job: Job, run: Run) -> str:
    """Two dense products take 8 D K operations a row."""
    with h5py.File(job.data) as file, np.load(f"{job.model}.{job.preset}.npz") as model:
        operations = 8 * len(file["descriptors"]) * model["means"].size
    return f"{operations / run.seconds / blas_rate():.0%} of {blas_rate() / 1e9:.0f} GFLOP/s"


def sift() -> None:
    run, _ = races(SIFT, ROOT_SIFT)
    table("The first line", "Result")
    row("Rows a second", f"{8 / run.seconds:.1f} million")
    row("Its speed, as a share of BLAS's for two dense products", share_of_blas(SIFT, run))
    if "avx512" in timed("fvcli info").printed:
        with outputs() as folder:
            row("With `FVCLI_ISA=avx2`", timed(f"FVCLI_ISA=avx2 {SIFT.line(folder)}", warm=SIFT.data))
    row("With `--backend numpy`", run_fvcli(SIFT, "--backend numpy")[0])


def short() -> None:
    races(ITEMS_OF_200, ITEMS_OF_20)


def deep() -> None:
    if not Path(DINO.data).exists():
        print("\nThe deep features need --images.")
        return
    runs = races(DINO, RESNET, HARD_DINO)
    table("Under the default preset", "Temperature", "Speed, as a share of BLAS's for the two products")
    for job, run in zip((DINO, RESNET), runs, strict=False):
        with np.load(f"{job.model}.auto.npz") as model:
            row(job.title, f"{model['temperature']:g}", share_of_blas(job, run))


def busy_samples(job: Job, options: str) -> int:
    """py-spy's count of the samples in which a thread runs, but for those in an import."""
    with outputs() as folder:
        spy = f"py-spy record --format raw --rate 200 {options} -o {folder}/samples --"
        line = job.line(folder).replace("fvcli", f"{sys.executable} -m fvcli", 1)
        timed(f"{spy} {line} > /dev/null 2>&1; test -s {folder}/vectors.h5", warm=job.data)
        stacks = (folder / "samples").read_text().splitlines()
    return sum(int(stack.rpartition(" ")[2]) for stack in stacks if "importlib" not in stack)


def threads() -> None:
    table("encode", "One thread", f"{len(CORES)} threads", "Gain", "Share that holds the GIL")
    for job in (SIFT, ITEMS_OF_200, ITEMS_OF_20):
        # On one core, or the thread that writes would already have the second to itself.
        with outputs() as folder:
            one = timed(f"taskset -c {CORES[0]} {job.line(folder, '--threads 1')}", warm=job.data)
        every = run_fvcli(job)[0]
        held = busy_samples(job, "--gil") / busy_samples(job, "")
        row(job.title, one, every, f"{one.seconds / every.seconds:.2f}", f"{held:.1%}")


def compare(title: str, ours: list[Run], name: str, theirs: list[Run]) -> None:
    ratio = median(ours).seconds / median(theirs).seconds
    row(title, median(ours), f"{name}: {median(theirs)}", f"{ratio:.2f}")


def overheads() -> None:
    table("Work", "fvcli", "Baseline", "Ratio of times")
    timed("fvcli encode items_of_200.h5 -m sift64.gmm.h5 --preset vlfeat --select '*/[1-5]???' -o v.h5 -q")
    ours = [timed(f"fvcli kernel v.h5 -o {OUTPUT} -q", warm="v.h5")]
    product = timed(f"{script('baselines.py')} product v.h5")
    in_memory = [product._replace(seconds=float(product.printed))]
    compare("kernel, 5,000 vectors of 32,768", ours, "`V @ V.T` in memory", in_memory)

    ours = [timed(f"fvcli encode tiny.npy -m sift64.gmm.h5 -o {OUTPUT} -q") for _ in range(7)]
    imports = [timed(f"{sys.executable} -c 'import numpy, h5py, click'") for _ in range(7)]
    compare("encode, one item of 100 rows", ours, "importing NumPy, h5py and click", imports)

    fit = (
        f"fvcli fit-gmm items_of_200.h5 --init sift64.gmm.h5 --tol 0 --max-iter 8 --memory 2G -o {OUTPUT} -q"
    )
    with Loopback(Path.cwd()) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        ours = [timed(f"{fit} --scheduler {cluster.address}", warm="items_of_200.h5")]
    compare("8 iterations on 2M rows, two Dask workers", ours, "two threads", [timed(f"{fit} --threads 2")])


def scale() -> None:
    table("Work, with `--memory 256M`", "A tenth", "Full size", "Ratio of times")
    datasets = "5000_datasets.h5", "50000_datasets.h5"
    files = "500_files", "5000_files"
    rows = "3M.npy", "30M.npy"
    for title, line, inputs in [
        ("encode, 50,000 datasets in one file", "fvcli encode {} -m small.gmm.h5", datasets),
        ("encode, 5,000 files, 256 open at most", "ulimit -n 256; fvcli encode {} -m small.gmm.h5", files),
        (
            "fit-gmm, 30M uint8 rows, two iterations",
            "fvcli fit-gmm {} --init quarter.gmm.h5 --max-iter 2",
            rows,
        ),
        ("encode, those rows as one item", "fvcli encode {} -m quarter.gmm.h5", rows),
    ]:
        small, large = (timed(f"{line.format(data)} --memory 256M -o {OUTPUT} -q") for data in inputs)
        row(title, small, large, f"{large.seconds / small.seconds:.1f}")


GROUPS = {group.__name__: group for group in (sift, short, deep, threads, overheads, scale)}


def describe_machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vlfeat = "built for this processor" if Path("vlfeat").exists() else "the system's"
    info = json.loads(timed("fvcli info --json").printed)
    return f"{len(CORES)} cores of {processor and processor[1]}; VLFeat is {vlfeat}; {info}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(GROUPS), help="default: %(default)s")
    parser.add_argument("--images", type=Path, help="photographs, for the deep features")
    parser.add_argument("--vlfeat", type=Path, help="VLFeat's source, to build it with AVX")
    arguments = parser.parse_args()
    chosen = arguments.only.split(",")
    if not set(chosen) <= set(GROUPS):
        parser.error(f"the groups are {', '.join(GROUPS)}")
    # In a process of its own: a child's peak memory starts from its parent's size.
    given = [
        f"--{name} {shlex.quote(str(path))}"
        for name in ("images", "vlfeat")
        if (path := getattr(arguments, name))
    ]
    timed(f"{script('workloads.py')} {shlex.quote(str(arguments.folder))} {' '.join(given)}")
    os.chdir(arguments.folder)
    print(describe_machine())
    for name in chosen:
        print(f"\n## {name}")
        GROUPS[name]()
    if {"sift", "short", "deep"} <= set(chosen):
        from chart import draw

        draw(speedups, CHART)


if __name__ == "__main__":
    main()
