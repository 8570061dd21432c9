"""Every command and the Python faces, beside the glue that a user would write: python commands.py WORK SET...

Each SET is a descriptors file with labels, as extract or examples/speech/mfcc.py writes it. With --tiny, it
also times 100,000 items of four rows.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import glue
import h5py
import numpy as np
from timing import row, script, table, timed

FIT = "-k 32 --sample 50000"
# The command, and the function of glue.py that does its work.
JOBS = [
    ("evaluate x.h5 --train @even.txt --test @odd.txt -o out.txt", "evaluate"),
    (f"fit-gmm x.h5 {FIT}", "fit_gmm"),
    ("encode x.h5 -m model.h5 --preset improved", "encode"),
    ("fit-classifier vectors.h5", "fit_classifier"),
    ("fit-regressor vectors.h5 --labels y.txt", "fit_regressor"),
    ("predict x.h5 -m classifier.h5 -o out.csv", "predict"),
    ("kernel vectors.h5", "kernel"),
    ("kernel vectors.h5 --top 10", "top"),
    ("fit-pca vectors.h5 -d 64", "fit_pca"),
    ("reduce vectors.h5 -m pca.h5", "reduce"),
    ("assign x.h5 -m model.h5", "assign"),
    ("assign x.h5 -m model.h5 --per-item -o out.csv", "per_item"),
    ("assign x.h5 -m classifier.h5", None),
    ("mle x.h5 --covariance diag", "mle"),
    ("merge shard-0.h5 shard-1.h5", "merge"),
    ("sample model.h5 -n 100000", "sample"),
    ("divergence model.h5 other.h5 -o out.json", "divergence"),
    ("plot vectors.h5 -o out.png", "plot"),
    ("info x.h5", "info"),
]
TINY = [
    "encode x.h5 -m model.h5",
    "encode x.h5 -m model.h5 --format hloc",
    "assign x.h5 -m classifier.h5",
    "assign x.h5 -m model.h5 --per-item -o out.csv",
]


def seconds_of(arguments: str) -> float:
    output = "" if " -o " in arguments or arguments.startswith("info") else "-o out.h5"
    force = "" if arguments.startswith("info") else "--force"
    return timed(f"fvcli {arguments} {output} {force} -q", warm="x.h5").seconds


def prepare() -> None:
    """The files that the jobs read, unless an earlier run left them."""
    with h5py.File("x.h5") as file:
        names = file["names"].asstr()[:]
        np.savetxt("y.txt", np.unique(file["labels"][:], return_inverse=True)[1] + 0.5)
    Path("even.txt").write_text("\n".join(names[::2]))
    Path("odd.txt").write_text("\n".join(names[1::2]))
    encode = "encode x.h5 -m model.h5 --preset improved"
    made = {
        "model.h5": f"fit-gmm x.h5 {FIT}",
        "other.h5": f"fit-gmm x.h5 {FIT} --seed 1",
        "vectors.h5": encode,
        "shard-0.h5": f"{encode} --shard 0/2",
        "shard-1.h5": f"{encode} --shard 1/2",
        "classifier.h5": "fit-classifier vectors.h5 -C 100",
        "pca.h5": "fit-pca vectors.h5 -d 64",
    }
    for name, arguments in made.items():
        if not os.path.exists(name):
            seconds_of(f"{arguments} -o {name}")


def best_of_two(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def python_faces() -> dict[str, tuple[float, float]]:
    """In this process, on arrays in memory."""
    import torch
    from skimage.feature import fisher_vector
    from sklearn.mixture import GaussianMixture

    import fvcli
    from fvcli.torch import FisherVector

    items = glue.items()
    gmm = glue.mixture()
    rows = np.concatenate(items)[:: max(sum(map(len, items)) // 20_000, 1)]
    encoder = fvcli.FisherVectorEncoder.load("model.h5", preset="improved", n_jobs=-1)
    pipeline = fvcli.load("vectors.h5")
    by_skimage = best_of_two(lambda: [fisher_vector(item, gmm, improved=True) for item in items])

    length = min(map(len, items))
    batch = torch.from_numpy(np.array([item[:length] for item in items[:64]], "f4")).requires_grad_()
    layer = FisherVector.load("model.h5", preset="vlfeat")
    weights, means, variances = map(torch.from_numpy, (gmm.weights_, gmm.means_, gmm.covariances_))

    def plain_layer(x: torch.Tensor) -> torch.Tensor:
        constants = weights.log() - (variances.log() + means**2 / variances).sum(1) / 2
        posteriors = (x @ (means / variances).T - x**2 @ (0.5 / variances).T + constants).softmax(2)
        mass, first, second = posteriors.sum(1)[..., None], posteriors.mT @ x, posteriors.mT @ x**2
        by_means = (first - mass * means) / variances.sqrt()
        by_variances = ((second - 2 * means * first + mass * means**2) / variances - mass) / 2**0.5
        vectors = (torch.cat([by_means, by_variances], 2) / weights.sqrt()[:, None]).flatten(1)
        return torch.nn.functional.normalize(vectors.sign() * (vectors.abs() + 1e-12).sqrt())

    by_plain_layer = best_of_two(lambda: plain_layer(batch).sum().backward())
    theirs = GaussianMixture(32, covariance_type="diag", reg_covar=1e-4, random_state=0)
    return {
        "`FisherVectorEncoder.transform`": (best_of_two(lambda: encoder.transform(items)), by_skimage),
        "`fvcli.load(...).transform`": (best_of_two(lambda: pipeline.transform(items)), by_skimage),
        "`GaussianMixture.fit`": (
            best_of_two(lambda: fvcli.GaussianMixture(32, random_state=0, n_jobs=-1).fit(rows)),
            best_of_two(lambda: theirs.fit(rows)),
        ),
        "`torch.FisherVector`, forward and backward": (
            best_of_two(lambda: layer(batch).sum().backward()),
            by_plain_layer,
        ),
        "the same after `.float()`": (
            best_of_two(lambda: layer.float()(batch).sum().backward()),
            by_plain_layer,
        ),
    }


def times_of_set(only: list[str]) -> dict[str, tuple[float, float | None]]:
    prepare()
    times = {}
    for arguments, peer in JOBS:
        if not only or arguments.split()[0] in only:
            ours = seconds_of(arguments)
            ours = min(ours, seconds_of(arguments)) if ours < 3 else ours
            theirs = peer and timed(f"{script('glue.py')} {peer} 2>/dev/null", warm="x.h5").seconds
            times[f"`{arguments.partition(' -o ')[0]}`"] = ours, theirs
    return times | (python_faces() if not only or "python" in only else {})


def tiny_items(source: Path) -> None:
    """Runs of four rows of the first 16 columns."""
    rows, offsets, labels = glue.read(source, "descriptors", "offsets", "labels")
    starts = np.random.default_rng(0).integers(0, len(rows) - 4, 100_000)
    with h5py.File("x.h5", "w") as file:
        file["descriptors"] = rows[(starts[:, None] + np.arange(4)).ravel(), :16]
        file["offsets"] = 4 * np.arange(len(starts) + 1)
        file["labels"] = labels[offsets.searchsorted(starts, "right") - 1]
    seconds_of("fit-gmm x.h5 -k 8 --sample 20000 -o model.h5")
    seconds_of("fit-classifier x.h5 -m model.h5 --select 'x/??' --select 'x/???' -C 1 -o classifier.h5")
    table("100,000 items of four rows", "Seconds")
    for arguments in TINY:
        row(f"`{arguments.partition(' -o ')[0]}`", f"{seconds_of(arguments):.2f}")


def enter(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--only", default="", help="Commands, or python, with commas between.")
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    work = given.work.resolve()
    sets = [path.resolve() for path in given.sets]
    results = []
    for path in sets:
        enter(work / path.stem)
        if not os.path.exists("x.h5"):
            os.symlink(path, "x.h5")
        results.append(times_of_set(list(filter(None, given.only.split(",")))))
    table(
        "Work", *(f"{path.stem}: {title}" for path in sets for title in ("fvcli", "times the glue's speed"))
    )
    for name in results[0]:
        pairs = [times[name] for times in results]
        row(
            name,
            *(
                cell
                for ours, theirs in pairs
                for cell in (f"{ours:.2f} s", f"{theirs / ours:.1f}" if theirs else "")
            ),
        )
    if given.tiny:
        enter(work / "tiny")
        tiny_items(sets[0])
