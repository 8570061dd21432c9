"""fit-gmm beside its peers, as Markdown: python benchmarks/fit.py FOLDER [--only PARTS] [--tables FOLDER]

FOLDER holds train.npy and held_out.npy, which workloads.py writes there if they are missing.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
from fit_peers import peer_fit
from small_sets import SmallSet, small_sets
from threadpoolctl import threadpool_limits
from timing import Run, median, script, timed

from fvcli.backends import choose_backend
from fvcli.backends.scorer import ScoreBatch, Scorer
from fvcli.batch import Rows
from fvcli.io.read.files import Files
from fvcli.mixture.base import Mixture
from fvcli.mixture.file import load_model
from fvcli.mixture.gaussian import GAUSSIANS
from fvcli.sklearn import GaussianMixture

PEERS = {"sklearn": "scikit-learn", "vlfeat": "VLFeat"}
FULL_SHAPES = [(50_000, 4, 32), (200_000, 8, 32), (50_000, 32, 64)]  # rows, D, K
SEEDS = (0, 1, 2)
ITEM_ROWS = 2000
MIN_ERROR = 1e-4  # nats a row: a tenth of the tolerance at which scikit-learn stops


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def seconds(run: Run) -> str:
    """Its peak memory is left out, since a child starts from the peak of this large process."""
    return f"{run.seconds:.2f} s"


def held_out(path: str, rows: np.ndarray) -> float:
    scorer = choose_backend(precision="double").scorer(load_model(Files(), path).mixture)
    return scorer.moments(map(Rows, np.array_split(rows, 20))).log_likelihood / len(rows)


def race(
    train: str, components: int, covariance: str, peers: list[str], test: np.ndarray
) -> list[tuple[str, Run, str]]:
    """Each program's time and held-out likelihood. fvcli runs with three seeds, around its peers."""

    def ours(seed: int) -> Run:
        options = f"-k {components} --covariance {covariance} --seed {seed}"
        return timed(f"fvcli fit-gmm {train} {options} -o fit-{seed}.h5 --force -q", warm=train)

    runs = [ours(SEEDS[0])]
    results = []
    for peer in peers:
        run = timed(
            f"{script('fit_peers.py')} {peer} {train} {components} {covariance} fit-{peer}.npz", warm=train
        )
        results.append((PEERS[peer], run, f"{held_out(f'fit-{peer}.npz', test):.3f}"))
    runs += map(ours, SEEDS[1:])
    likelihoods = ", ".join(f"{held_out(f'fit-{seed}.h5', test):.3f}" for seed in SEEDS)
    return [("fvcli", median(runs), likelihoods), *results]


def diagonal() -> None:
    results = race("train.npy", 256, "diag", list(PEERS), np.load("held_out.npy"))
    table("200,000 rows, D = 64, K = 256", "Time", "Times fvcli's time", "Held-out log-likelihood a row")
    for name, run, likelihood in results:
        row(name, seconds(run), f"{run.seconds / results[0][1].seconds:.1f}", likelihood)


def full() -> None:
    train = np.load("train.npy")
    test = np.load("held_out.npy")
    lines = []
    for rows, dims, components in FULL_SHAPES:
        np.save("fit-full.npy", train[:rows, :dims])
        (_, ours, own), (_, theirs, other) = race(
            "fit-full.npy", components, "full", ["sklearn"], test[:, :dims]
        )
        gain = encode_gain(load_model(Files(), "fit-0.h5").mixture, np.ascontiguousarray(test[:, :dims]))
        ratio = f"{theirs.seconds / ours.seconds:.1f}"
        lines.append(
            (
                f"{rows:,} rows, D = {dims}, K = {components}",
                seconds(ours),
                seconds(theirs),
                ratio,
                own,
                other,
                gain,
            )
        )
    table(
        "Full covariances",
        "fvcli",
        "scikit-learn",
        "Ratio",
        "fvcli's held-out",
        "Its held-out",
        "Encode's gain",
    )
    for line in lines:
        row(*line)


def encode_gain(mixture: Mixture, rows: np.ndarray) -> str:
    """How many times as fast the products make items' scores as the formulas do, component by component."""
    items = [Rows(part) for part in np.split(rows[: 20 * ITEM_ROWS], 20)]
    times = []
    for scorer in (Scorer(mixture), choose_backend().scorer(mixture)):
        with threadpool_limits(1):
            started = time.perf_counter()
            for item in items:
                scorer.scores(ScoreBatch.of([item]))
            times.append(time.perf_counter() - started)
    return f"{times[0] / times[1]:.1f}"


def compare(case: SmallSet, seed: int) -> tuple[np.ndarray, bool]:
    """Each held-out row's log-likelihood under fvcli's fit less that under scikit-learn's.

    With it comes whether scikit-learn's has a spike: a variance that is little more than its `reg_covar`.
    """
    train, test = np.array_split(case.rows, 2)
    ours = GaussianMixture(case.components, covariance_type=case.covariance, random_state=seed).fit(train)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        theirs = GAUSSIANS[case.covariance](
            *peer_fit("sklearn", train, case.components, case.covariance, seed)
        )
    thinnest = min(theirs.covariance(k).diagonal().min() for k in range(case.components))
    return ours.score_samples(test) - theirs.posteriors(test)[1], bool(thinnest < 2e-6)


def small(tables: Path | None) -> None:
    table("Set", "K", "Covariance", "fvcli less scikit-learn, by seed", "Standard error", "Verdict")
    for cases in zip(*(small_sets(seed, tables) for seed in SEEDS), strict=True):
        gaps, spikes = zip(*map(compare, cases, SEEDS), strict=True)
        means = np.array([gap.mean() for gap in gaps])
        # The held-out rows are one source of noise, and the fit, which changes with the seed, is another.
        of_rows = np.sqrt(sum(gap.var() / len(gap) for gap in gaps)) / len(gaps)
        error = max(of_rows, means.std(ddof=1) / np.sqrt(len(means)), MIN_ERROR)
        lost = means < -2 * max(of_rows, MIN_ERROR)
        if lost.any() and all(np.array(spikes)[lost]):
            verdict = "scikit-learn has spikes on tied values"
        elif means.mean() < -2 * error:
            verdict = "**worse**"
        else:
            verdict = (
                "better"
                if means.mean() > 2 * error or (means > 2 * max(of_rows, MIN_ERROR)).all()
                else "level"
            )
        by_seed = ", ".join(f"{mean:+.3f}" for mean in means)
        row(cases[0].name, cases[0].components, cases[0].covariance, by_seed, f"{error:.3f}", verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="diagonal,full,small")
    parser.add_argument(
        "--tables", type=lambda text: Path(text).resolve(), help="has faithful.csv and horse_kicks.csv"
    )
    arguments = parser.parse_args()
    # Settings that would hold back the peers' BLAS, or make every start compile Python again.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    parts = arguments.only.split(",")
    if parts != ["small"] and not Path("held_out.npy").exists():
        timed(f"{script('workloads.py')} .")
    for part in parts:
        {"diagonal": diagonal, "full": full, "small": lambda: small(arguments.tables)}[part]()


if __name__ == "__main__":
    main()
