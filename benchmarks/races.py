"""One encoding job, timed on fvcli and on its peers."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from timing import Run, median, script, timed

CORES = sorted(os.sched_getaffinity(0))
PEERS = {"jax": "Dense, `jax.jit`", "skimage": "scikit-image", "vlfeat": "VLFeat"}
SLOW_PEERS_DO = 16  # one item in this many; their time for the rest is scaled from that
SAME_VECTOR = 0.02  # how far the dense peer's float32 vector may lie from fvcli's


class Job(NamedTuple):
    title: str
    data: str
    model: str
    preset: str = "auto"
    peers: tuple[str, ...] = tuple(PEERS)
    dense_does: int = 1  # as SLOW_PEERS_DO

    @property
    def name(self) -> str:
        """Its title, with the counts of its data filled in."""
        with h5py.File(self.data) as file:
            return self.title.format(rows=len(file["descriptors"]), items=len(file["offsets"]) - 1)

    def line(self, folder: Path, options: str = "", command: str = "fvcli") -> str:
        [model] = Path().glob(f"{self.model}.gmm.*")
        arguments = f"{self.data} -m {model} --preset {self.preset} {options}"
        return f"{command} encode {arguments} -o {folder}/vectors.h5 -q"


@contextmanager
def outputs() -> Iterator[Path]:
    """A folder in memory. On a disk fvcli would wait for its file to be synced, and the peers would not."""
    folder = tempfile.mkdtemp(dir="/dev/shm")
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder)


def first_vector(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["vectors"][0]


def run_fvcli(job: Job, options: str = "", command: str = "fvcli") -> tuple[Run, np.ndarray]:
    with outputs() as folder:
        return timed(job.line(folder, options, command), warm=job.data), first_vector(folder / "vectors.h5")


def run_peer(job: Job, library: str, each_core: bool) -> tuple[float, np.ndarray]:
    """Its seconds for the whole job, as one process with its own threads, or as one process on each core."""
    does = job.dense_does if library == "jax" else SLOW_PEERS_DO
    start = f"{script('peers.py')} {library} {job.data} {job.model}.{job.preset}.npz"
    with outputs() as folder:
        if each_core:
            lines = [
                f"OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 {start} {folder}/{part}.h5 "
                f"--part {part} --parts {does * len(CORES)} --core {core} &"
                for part, core in enumerate(CORES)
            ]
            run = timed(" ".join([*lines, "wait"]), warm=job.data)
        else:
            run = timed(f"{start} {folder}/0.h5 --parts {does}", warm=job.data)
        loops = [float(seconds) for seconds in run.printed.split()]
        assert len(loops) == (len(CORES) if each_core else 1), f"{library} failed"
        # Starting and compiling happen once, however long the job is.
        return run.seconds + (does - 1) * float(np.mean(loops)), first_vector(folder / "0.h5")


def race(job: Job, peers: list[str]) -> tuple[Run, dict[str, float]]:
    """fvcli's median of runs before, between and after its peers' runs, and each peer's best seconds."""
    peers = [peer for peer in peers if peer in job.peers]
    run, vector = run_fvcli(job)
    ours = [run]
    theirs = {}
    if "jax" in peers:
        tries = [run_peer(job, "jax", each_core) for each_core in (False, True)]
        theirs["jax"] = min(seconds for seconds, _ in tries)
        gap = np.linalg.norm(tries[0][1] - vector)
        assert gap < SAME_VECTOR, f"the dense peer's vector is {gap:.2g} from fvcli's, so it does another job"
    ours.append(run_fvcli(job)[0])
    for library in peers:
        if library != "jax":  # most of their work is on one thread
            theirs[library] = run_peer(job, library, each_core=True)[0]
    ours.append(run_fvcli(job)[0])
    return median(ours), theirs
