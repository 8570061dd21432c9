"""Preparing images in other processes, which threads then wait for.

Opening a small image is mostly Python, and dense SIFT is hundreds of NumPy calls. Both hold the GIL for too
much of their time to fill many cores from threads.

The standard pools do not serve. They fork a process that may hold a card, or run the caller's script again,
and they unpickle every result in one thread. Here each thread receives its own arrays, without the GIL.
"""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fvcli.errors import FvError
from fvcli.extract.images import Prepared, quiet_decoders
from fvcli.io.source import MachineError, Source

Preparer = Callable[[Source], Prepared]
BlockPreparer = Callable[[list[Source]], list[Prepared | FvError]]

PROCESS_BYTES = 64 << 20  # an interpreter, with NumPy and Pillow
CHUNK_IMAGES = 8  # sent to a process at once
SOCKET_BYTES = 4 << 20  # asked of the system, so that a result seldom has to go in parts
# It takes this program's path before any import, so that it finds the same fvcli and nothing in the folder.
PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from fvcli.extract.workers import serve; serve()"


@contextmanager
def preparing(prepare: Preparer, processes: int) -> Iterator[BlockPreparer]:
    """A function for many threads to call at once. With no `processes`, it works in the calling thread."""
    if not processes:
        keep_freed_memory()
        yield partial(_prepare_each, prepare)
        return
    idle: SimpleQueue[socket.socket] = SimpleQueue()

    def prepare_chunk(sources: list[Source]) -> list[Prepared | FvError]:
        if any(source.spooled for source in sources):  # no other process can open a spooled pipe
            return _prepare_each(prepare, sources)
        line = idle.get()
        try:
            _send(line, (prepare, sources))
            results = _receive(line)
        except (EOFError, OSError) as error:
            cause = f"the process that was reading {sources[0].name} has ended"
            raise MachineError(cause, "If it was killed for its memory, lower --threads.") from error
        finally:
            idle.put(line)
        if isinstance(results, Exception):
            raise results
        return results

    def prepare_block(sources: list[Source]) -> list[Prepared | FvError]:
        chunks = [sources[start : start + CHUNK_IMAGES] for start in range(0, len(sources), CHUNK_IMAGES)]
        done = pool.map(prepare_chunk, chunks) if len(chunks) > 1 else map(prepare_chunk, chunks)
        return [result for results in done for result in results]

    with ThreadPoolExecutor(processes) as pool, ExitStack() as stack:
        for _ in range(processes):
            idle.put(stack.enter_context(_process()))
        yield prepare_block


@contextmanager
def _process() -> Iterator[socket.socket]:
    """The line to a new process. That ends when the line closes, so it cannot outlive a killed job."""
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    with theirs:  # in its own session, it leaves Ctrl-C to us
        command = [sys.executable, "-c", PROGRAM, *map(str, sys.path)]
        process = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
        )
    with process, ours:
        try:
            yield ours
        finally:
            process.kill()  # it holds nothing, and Python takes a while to end by itself


def serve() -> None:
    """The whole life of such a process."""
    keep_freed_memory()
    line = socket.socket(fileno=0)
    with quiet_decoders(), threadpool_limits(1), suppress(EOFError, ConnectionError):
        while True:
            prepare, sources = _receive(line)
            try:
                results: object = _prepare_each(prepare, sources)
            except Exception as error:
                results = error
            _send(line, results)


def _prepare_each(prepare: Preparer, sources: list[Source]) -> list[Prepared | FvError]:
    results: list[Prepared | FvError] = []
    for source in sources:
        try:
            results.append(prepare(source))
        except FvError as error:
            results.append(type(error)(error.cause, error.remedy))  # its traceback would keep the pixels
    return results


def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, unless it has seen a larger block freed.

    Faulting it in again for every image would take a third of dense SIFT's time.
    """
    np.empty(31 << 20, np.uint8)  # the largest block that it learns from; it is never touched


def _send(line: socket.socket, message: object) -> None:
    """The number of parts and their lengths, then the pickle, and then each array's memory as it is."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    lengths = [len(rest), *(array.raw().nbytes for array in arrays)]
    line.sendall(np.array([len(lengths), *lengths], np.int64).tobytes() + rest)
    for array in arrays:
        line.sendall(array.raw())


def _receive(line: socket.socket) -> Any:
    """The line joins two processes of this job, and no other can reach it. No file is unpickled here."""
    [count] = _read(line, 8).view(np.int64)
    rest, *arrays = (_read(line, length) for length in _read(line, 8 * count).view(np.int64))
    return pickle.loads(rest.data, buffers=arrays)


def _read(line: socket.socket, length: int) -> np.ndarray:
    data = np.empty(length, np.uint8)
    filled = 0
    while filled < length:
        if not (received := line.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += received
    return data
