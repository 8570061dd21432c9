"""Who decodes a block's images: the task's own thread, or for a card, other processes.

A card takes thousands of images a second. Threads cannot give it that many, since much of opening a small
image is Python, which holds the GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial

from fvcli.errors import FvError
from fvcli.extract.extractor import Loader
from fvcli.extract.images import Loaded, quiet_decoders
from fvcli.io.source import MachineError, Source

Decoder = Callable[[list[Source]], list[Loaded | FvError]]
PROCESS_BYTES = 64 << 20  # an interpreter, with NumPy and Pillow
CHUNK_IMAGES = 8  # sent to a process at once
IDLE_SECONDS = 30  # after which a process ends, as it must if the job was killed


@contextmanager
def decoder(load: Loader, processes: int) -> Iterator[Decoder]:
    if not processes:
        yield partial(_load_each, load)
        return
    # Unlike multiprocessing's, these neither fork a process that holds a card nor run its script again.
    from joblib.externals.loky import ProcessPoolExecutor

    def decode(sources: list[Source]) -> list[Loaded | FvError]:
        chunks = [sources[start : start + CHUNK_IMAGES] for start in range(0, len(sources), CHUNK_IMAGES)]
        try:
            return [loaded for chunk in pool.map(partial(_load_quietly, load), chunks) for loaded in chunk]
        except BrokenExecutor as error:
            cause = "a process that decodes images was killed"
            raise MachineError(cause, "Give the job more memory, or lower --threads.") from error

    with ProcessPoolExecutor(processes, timeout=IDLE_SECONDS, env={"OPENBLAS_NUM_THREADS": "1"}) as pool:
        yield decode


def _load_each(load: Loader, sources: list[Source]) -> list[Loaded | FvError]:
    results: list[Loaded | FvError] = []
    for source in sources:
        try:
            results.append(load(source))
        except FvError as error:
            results.append(type(error)(error.cause, error.remedy))  # its traceback would keep the pixels
    return results


def _load_quietly(load: Loader, sources: list[Source]) -> list[Loaded | FvError]:
    with quiet_decoders():
        return _load_each(load, sources)
