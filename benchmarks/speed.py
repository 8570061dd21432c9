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
SIFT = Job("{rows:,} SIFT rows in items of 5,000", "sift64.h5", "sift64", dense_does=4)
ROOT_SIFT = Job("{rows:,} uint8 rows, `--root --pca 80`", "sift_uint8.h5", "root", dense_does=4)
REDUCED = Job("those rows, already reduced to 80", "sift80.h5", "sift80", "improved", peers=())
IMAGES = Job("dense SIFT of {items:,} images, `--root --pca 80`", "images.h5", "images", peers=())
ITEMS_OF_200 = Job("{rows:,} SIFT rows in items of 200", "items_of_200.h5", "sift64")
ITEMS_OF_20 = Job("{rows:,} SIFT rows in items of 20", "items_of_20.h5", "sift64")
DINO = Job("{items:,} images of 256 DINOv2 tokens, D = 384", "dino.h5", "dino", peers=("jax",), dense_does=4)
RESNET = Job("{items:,} ResNet maps of 7 x 7, D = 2,048", "resnet.h5", "resnet", peers=("jax",), dense_does=4)
HARD_DINO = Job("the DINOv2 tokens, `--preset improved`", "dino.h5", "dino", "improved", dense_does=4)
TINY = f"fvcli encode tiny.npy -m sift64.gmm.h5 -o {OUTPUT} -q"

settings = argparse.Namespace()  # the command line
speedups: dict[str, float] = {}  # for the chart


def present(*jobs: Job) -> list[Job]:
    """Some inputs exist only with --images."""
    return [job for job in jobs if Path(job.data).exists()]


def races(*jobs: Job) -> list[Run]:
    """Prints their table, and returns fvcli's runs."""
    baseline = [f"`{settings.baseline}`"] if settings.baseline else []
    table("encode", "fvcli", *baseline, *(PEERS[peer] for peer in settings.peers), "Times the fastest peer")
    runs = []
    for job in jobs:
        ours, theirs = race(job, settings.peers)
        cells = [f"{theirs[peer]:.1f} s" if peer in theirs else "" for peer in settings.peers]
        if baseline:
            cells.insert(0, str(run_fvcli(job, command=settings.baseline)[0]))
        ratio = min(theirs.values(), default=0) / ours.seconds
        row(job.name, ours, *cells, f"{ratio:.1f}" if theirs else "")
        if theirs:
            speedups[job.name.replace("`", "")] = ratio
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
    run, as_bytes, reduced = races(SIFT, ROOT_SIFT, REDUCED)
    with h5py.File(SIFT.data) as file:
        rows = len(file["descriptors"])
    table("Figure", "Result")
    row("The bytes' time over that of the same rows reduced", f"{as_bytes.seconds / reduced.seconds:.2f}")
    row("Rows a second, on the first line", f"{rows / run.seconds / 1e6:.1f} million")
    row("Its speed, as a share of BLAS's for two dense products", share_of_blas(SIFT, run))


def images() -> None:
    races(*present(IMAGES))


def variants() -> None:
    table("Another way to do the same job", SIFT.name)
    if "avx512" in timed("fvcli info").printed:
        row("With `FVCLI_ISA=avx2`", run_fvcli(SIFT, command="FVCLI_ISA=avx2 fvcli")[0])
    row("With `--backend numpy`", run_fvcli(SIFT, "--backend numpy")[0])
    if hard := present(HARD_DINO):
        races(*hard)


def short() -> None:
    races(ITEMS_OF_200, ITEMS_OF_20)


def deep() -> None:
    if not Path(DINO.data).exists():
        print("\nThe deep features need --images.")
        return
    runs = races(DINO, RESNET)
    table("Under the default preset", "Temperature", "Speed, as a share of BLAS's for the two products")
    for job, run in zip((DINO, RESNET), runs, strict=True):
        with np.load(f"{job.model}.auto.npz") as model:
            row(job.name, f"{model['temperature']:g}", share_of_blas(job, run))


def busy_samples(job: Job, options: str) -> tuple[int, int]:
    """py-spy's samples of running threads, but for imports: all of them, and the main thread's."""
    with outputs() as folder:
        spy = f"py-spy record --format raw --rate 200 {options} -o {folder}/samples --"
        line = job.line(folder, command=f"{sys.executable} -m fvcli")
        timed(f"{spy} {line} > /dev/null 2>&1; test -s {folder}/vectors.h5", warm=job.data)
        lines = (folder / "samples").read_text().splitlines()
    stacks = [line.rpartition(" ") for line in lines if "importlib" not in line]
    serial = sum(int(count) for stack, _, count in stacks if "_bootstrap_inner" not in stack)
    return sum(int(count) for _, _, count in stacks), serial


def threads() -> None:
    start_up = median([timed(TINY) for _ in range(3)]).seconds
    gains = "Gain", f"Gain, less {start_up:.2f} s of start-up"
    table("encode", "One thread", f"{len(CORES)} threads", *gains, "Share in the GIL", "In the main thread")
    for job in present(SIFT, ROOT_SIFT, DINO, ITEMS_OF_200):
        # On one core, or the threads that write would already have the second to themselves.
        one = run_fvcli(job, "--threads 1", command=f"taskset -c {CORES[0]} fvcli")[0]
        every = run_fvcli(job)[0]
        busy, serial = busy_samples(job, "")
        held, _ = busy_samples(job, "--gil")
        gains = (f"{(one.seconds - less) / (every.seconds - less):.2f}" for less in (0, start_up))
        row(job.name, one, every, *gains, f"{held / busy:.1%}", f"{serial / busy:.1%}")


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

    ours = [timed(TINY) for _ in range(7)]
    imports = [timed(f"{sys.executable} -c 'import numpy, h5py, click'") for _ in range(7)]
    compare("encode, one item of 100 rows", ours, "importing NumPy, h5py and click", imports)


def dask() -> None:
    """The workers have done a fit before, as a running cluster's have."""
    table("fit-gmm on the items of 200", "Two Dask workers", "Two threads", "Ratio of times")
    fit = f"fvcli fit-gmm items_of_200.h5 --init sift64.gmm.h5 --tol 0 --memory 2G -o {OUTPUT} -q"
    with Loopback(Path.cwd()) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        ways = f"--scheduler {cluster.address}", "--threads 2"
        timed(f"{fit} --max-iter 0 {ways[0]}", warm="items_of_200.h5")
        short, long = ([timed(f"{fit} --max-iter {steps} {way}") for way in ways] for steps in (1, 8))
    row("8 iterations", *long, f"{long[0].seconds / long[1].seconds:.2f}")
    each = [(eight.seconds - one.seconds) / 7 for one, eight in zip(short, long, strict=True)]
    row("each further iteration", *(f"{seconds:.2f} s" for seconds in each), f"{each[0] / each[1]:.2f}")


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


GROUPS = {
    group.__name__: group for group in (sift, images, short, deep, variants, threads, dask, overheads, scale)
}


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
    parser.add_argument("--peers", default=",".join(PEERS), type=lambda names: names.split(","))
    parser.add_argument("--baseline", metavar="COMMAND", help="an earlier fvcli, to time beside this one")
    parser.add_argument("--size", type=float, default=1, help="of the inputs that are yet to be made")
    parser.parse_args(namespace=settings)
    chosen = settings.only.split(",")
    if not (set(chosen) <= set(GROUPS) and set(settings.peers) <= set(PEERS)):
        parser.error(f"the groups are {', '.join(GROUPS)}, and the peers {', '.join(PEERS)}")
    # The baseline fits the models, as it may be unable to read newer ones.
    given = {"images": settings.images, "vlfeat": settings.vlfeat, "fitter": settings.baseline}
    arguments = [str(settings.folder), f"--size={settings.size}", *(["--scale"] if "scale" in chosen else [])]
    arguments += [f"--{name}={value}" for name, value in given.items() if value]
    # In a process of its own: a child's peak memory starts from its parent's size.
    timed(f"{script('workloads.py')} {shlex.join(arguments)}")
    os.chdir(settings.folder)
    print(describe_machine())
    for name in chosen:
        print(f"\n## {name}")
        GROUPS[name]()
    if {"sift", "short", "deep"} <= set(chosen):
        from chart import draw

        draw(speedups, CHART)


if __name__ == "__main__":
    main()
