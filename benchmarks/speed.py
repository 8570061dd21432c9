"""Speed and memory beside the peers, as Markdown: python speed.py FOLDER [GROUP,...]

Each of fvcli's figures is the median of runs before, between and after its peers' runs.
"""

import json
import os
import sys
from pathlib import Path

from loopback import Loopback
from timing import OUTPUT, Run, median, script, timed

PEER = script("peers.py")
MODELS = {
    "sift64.gmm.h5": "train.npy -k 256",
    "root.gmm.h5": "sift_uint8.h5 -k 256 --root --pca 80 --sample 256000",
    "wide16.gmm.h5": "wide.h5 -k 16 --sample 50000",
    "wide64.gmm.h5": "wide.h5 -k 64 --sample 50000",
    "small.gmm.h5": "train.npy -k 8",
    "quarter.gmm.h5": "10M.npy -k 64 --sample 100000",
}
speedups: dict[str, tuple[float, float]] = {}  # for the chart: measured, and aimed at


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def race(ours: list[str], peers: list[str], warm: str) -> tuple[list[Run], list[Run]]:
    runs, theirs = [[timed(line, warm)] for line in ours], []
    for peer in peers:
        theirs.append(timed(peer, warm))
        for own, line in zip(runs, ours, strict=True):
            own.append(timed(line, warm))
    return list(map(median, runs)), theirs


def processor_seconds(arguments: str) -> list[float]:
    """Of fvcli's main thread, and of all its threads."""
    code = "import atexit, time; atexit.register(lambda: print(time.thread_time(), time.process_time()))"
    line = f"{sys.executable} -c '{code}; import fvcli.__main__' {arguments} -o {OUTPUT} -q"
    return list(map(float, timed(line, "sift64.h5").printed.split()))


def encode() -> None:
    is_avx512 = "avx512" in timed("fvcli info").printed
    variants = {"the same, AVX2 build": ("FVCLI_ISA=avx2 {}", 0)} if is_avx512 else {}
    variants |= {
        "the same, `--backend numpy`": ("{} --backend numpy", 8),
        "the same, one thread": ("{} --threads 1", 0),
    }
    jobs = [
        ("sift64.h5", "sift64.gmm.h5", {"8M rows in items of 5,000": ("{}", 30), **variants}),
        ("short_items.h5", "sift64.gmm.h5", {"2M rows in items of 200": ("{}", 10)}),
        ("sift_uint8.h5", "root.gmm.h5", {"8M uint8 rows, `--root --pca 80`": ("{}", 20)}),
        ("wide.h5", "wide16.gmm.h5", {"1.28M float16 rows, D = 768, K = 16": ("{}", 5)}),
        ("wide.h5", "wide64.gmm.h5", {"1.28M float16 rows, D = 768, K = 64": ("{}", 5)}),
    ]
    table("encode", "fvcli", "VLFeat", "scikit-image", "Times the faster peer", "Aim")
    seconds = []
    for data, model, cases in jobs:
        lines = [form.format(f"fvcli encode {data} -m {model} -o {OUTPUT} -q") for form, _ in cases.values()]
        peers = [f"{PEER} encode {library} {data} {model} {OUTPUT}" for library in ("vlfeat", "skimage")]
        ours, theirs = race(lines, peers, data)
        for (title, (_, aim)), run in zip(cases.items(), ours, strict=True):
            ratio = min(peer.seconds for peer in theirs) / run.seconds
            row(title, run, *theirs, f"{ratio:.1f}", aim or "")
            speedups[f"encode: {title}".replace("`", "")] = ratio, aim
            seconds.append(run.seconds)
    operations, reading = (
        float(timed(f"{PEER} blas numpy").printed),
        timed("cat wide.h5 > /dev/null", "wide.h5").seconds,
    )
    limit, rate = operations / (4 * 64 * 256), 8e6 / seconds[0]
    main_thread, all_threads = processor_seconds("encode sift64.h5 -m sift64.gmm.h5")
    table("Figure", "Value")
    row("BLAS's float32 rate", f"{operations / 1e9:.0f} GFLOP/s")
    row("The limit: that rate over 4DK operations a row", f"{limit / 1e6:.1f}M rows a second")
    row("The first line", f"{rate / 1e6:.1f}M rows a second, {rate / limit:.0%} of the limit")
    row("Its serial part: the main thread's processor time", f"{main_thread:.2f} s of {all_threads:.2f} s")
    shares = f"{reading / seconds[-2]:.0%} and {reading / seconds[-1]:.0%}"
    row("The last two lines, as a share of the rate of `cat` on their cached file", shares)


def fit() -> None:
    peers = [f"{PEER} fit {library} train.npy {library}.npz" for library in ("vlfeat", "sklearn")]
    ours, theirs = race(["fvcli fit-gmm train.npy -k 256 -o fvcli.h5 -q"], peers, "train.npy")
    table("fit-gmm, 200,000 rows", "Time, memory", "Times fvcli's time", "Held-out log-likelihood a row")
    models = {"fvcli": "fvcli.h5", "VLFeat": "vlfeat.npz", "scikit-learn": "sklearn.npz"}
    for (name, model), run in zip(models.items(), ours + theirs, strict=True):
        *_, count, likelihood = timed(f"fvcli predict held_out.npy -m {model}").printed.split(",")
        row(name, run, f"{run.seconds / ours[0].seconds:.1f}", f"{float(likelihood) / int(count):.3f}")
    speedups["fit-gmm: 200,000 rows"] = min(peer.seconds for peer in theirs) / ours[0].seconds, 30


def overheads() -> None:
    table("Work", "fvcli", "Baseline", "Ratio of times", "Aim")
    timed("fvcli encode short_items.h5 -m sift64.gmm.h5 --preset vlfeat --select '*/[1-5]???' -o v.h5 -q")
    (ours,), theirs = race([f"fvcli kernel v.h5 -o {OUTPUT} -q"], [f"{PEER} product numpy v.h5"] * 4, "v.h5")
    product = median([run._replace(seconds=float(run.printed)) for run in theirs])
    row(
        "kernel, 5,000 vectors of 32,768",
        ours,
        f"`V @ V.T` in memory: {product}",
        f"{ours.seconds / product.seconds:.2f}",
        1.25,
    )
    imports = f"{sys.executable} -c 'import numpy, h5py, click'"
    (ours,), theirs = race(
        [f"fvcli encode tiny.npy -m sift64.gmm.h5 -o {OUTPUT} -q"], [imports] * 20, "tiny.npy"
    )
    ratio = ours.seconds / median(theirs).seconds
    row(
        "encode, one item of 100 rows",
        ours,
        f"importing NumPy, h5py and click: {median(theirs)}",
        f"{ratio:.2f}",
        1.5,
    )
    job = f"fvcli fit-gmm sift64.h5 --init sift64.gmm.h5 --tol 0 --max-iter 12 --memory 3G -o {OUTPUT} -q"
    with Loopback(Path.cwd()) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        (ours,), theirs = race(
            [f"{job} --scheduler {cluster.address}"], [f"{job} --threads 2"] * 2, "sift64.h5"
        )
        remote = f"fit-gmm sift64.h5 --init sift64.gmm.h5 --tol 0 --scheduler {cluster.address} --max-iter"
        short, long = (processor_seconds(f"{remote} {iterations}")[1] for iterations in (1, 11))
    local = median(theirs)
    row(
        "12 iterations on 8M rows, two Dask workers",
        ours,
        f"two threads: {local}",
        f"{ours.seconds / local.seconds:.2f}",
        1.25,
    )
    blocks = 8_000_000 // 55_000 + 1  # eleven items fit a block
    print(
        f"\nThe coordinator spends {(long - short) / 10 / blocks * 1000:.1f} ms of processor time on a block."
    )


def scale() -> None:
    table("Work, with `--memory 256M`", "A tenth", "Full size", "Ratio of times")
    options = f"--memory 256M -o {OUTPUT} -q"
    jobs = {
        "encode, 100,000 datasets in one file": (
            "fvcli encode {} -m small.gmm.h5",
            "10000_datasets.h5",
            "100000_datasets.h5",
        ),
        "encode, 10,000 files, 256 open at most": (
            "ulimit -n 256; fvcli encode {} -m small.gmm.h5",
            "1000_files",
            "10000_files",
        ),
        "fit-gmm, 100M uint8 rows, two iterations": (
            "fvcli fit-gmm {} --init quarter.gmm.h5 --max-iter 2",
            "10M.npy",
            "100M.npy",
        ),
        "encode, those rows as one item": ("fvcli encode {} -m quarter.gmm.h5", "10M.npy", "100M.npy"),
    }
    for title, (line, *inputs) in jobs.items():
        small, large = (
            median([timed(f"{line.format(data)} {options}") for _ in range(3)]) for data in inputs
        )
        row(title, small, large, f"{large.seconds / small.seconds:.1f}")
    table("2 GB input, `--memory 256M`", "Time, peak memory")
    for line in (
        "fit-gmm sift64.h5 -k 256 --max-iter 2",
        "encode sift64.h5 -m sift64.gmm.h5",
        "kernel sift64.h5 -m sift64.gmm.h5",
        "mle sift64.h5",
    ):
        row(f"`{line}`", timed(f"fvcli {line} {options}", "sift64.h5"))


def main(folder: str, only: str = "encode,fit,overheads,scale") -> None:
    # Settings that would hold back the peers' BLAS, or make every start compile Python again.
    for name in (
        "OPENBLAS_CORETYPE",
        "OPENBLAS_L2_SIZE",
        "OPENBLAS_NUM_THREADS",
        "OMP_NUM_THREADS",
        "PYTHONDONTWRITEBYTECODE",
    ):
        os.environ.pop(name, None)
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    timed(f"{script('workloads.py')} .")
    for model, options in MODELS.items():
        timed(f"fvcli fit-gmm {options} -o {model} -q")
    print(json.loads(timed("fvcli info --json").printed))
    for group in only.split(","):
        {"encode": encode, "fit": fit, "overheads": overheads, "scale": scale}[group]()
    if speedups:
        from chart import draw

        draw(speedups, "speed.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
