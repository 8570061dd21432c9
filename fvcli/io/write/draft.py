"""An output while it is written: it opens as nothing, many threads fill it, and it is hashed on the way."""

from __future__ import annotations

import ctypes
import io
import os
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from xxhash import xxh3_64

from fvcli.io.kinds import UNFINISHED

CHUNK_BYTES = 1 << 21  # what one thread writes and hashes at a time
MAX_THREADS = 16
# A local file system lets one write into a file at a time, and the others spin on cores that could compute.
# A parallel one takes several. So a job has one writer for this many threads.
THREADS_PER_WRITER = 4
MIN_VIEW_BYTES = 1 << 16  # a smaller piece is copied, which costs less than keeping it and writing it alone
SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # only Linux has it


def checksum(descriptor: int, length: int, threads: int = 1, known: Mapping[int, bytes] | None = None) -> str:
    """Of a file's first `length` bytes: the hash of its chunks' hashes. Those `known` are not read again."""
    hashes = dict(known or {})
    starts = range(0, length, CHUNK_BYTES)
    unknown = [start for start in starts if start not in hashes]

    def hash_of(start: int) -> bytes:
        return xxh3_64(os.pread(descriptor, min(CHUNK_BYTES, length - start), start)).digest()

    with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        hashes.update(zip(unknown, (pool.map if len(unknown) > 2 else map)(hash_of, unknown), strict=True))
    return xxh3_64(b"".join(hashes[start] for start in starts)).hexdigest()


class _Veiled(io.FileIO):
    """A file whose first bytes wait in memory, while UNFINISHED stands in their place on the disk."""

    def __init__(self, file: str | int, mode: str) -> None:
        super().__init__(file, mode, closefd=isinstance(file, str))
        self.head = bytearray(len(UNFINISHED))

    def write_at(self, position: int, data: memoryview) -> None:
        if position < len(UNFINISHED):
            held = data[: len(UNFINISHED) - position]
            stop = position + len(held)
            self.head[position:stop] = held
            write_all(self.fileno(), position, memoryview(UNFINISHED[position:stop]))
            position, data = stop, data[len(held) :]
        write_all(self.fileno(), position, data)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self.write_at(self.tell(), view)
        self.seek(len(view), os.SEEK_CUR)
        return len(view)

    def readinto(self, buffer: Any) -> int:
        position = self.tell()
        count = super().readinto(buffer) or 0
        held = self.head[position : position + count]
        memoryview(buffer).cast("B")[: len(held)] = held
        return count


class Draft(io.BufferedRandom):
    """An ordinary file to write. Large runs of bytes go faster through `stream`."""

    def __init__(self, file: str | int, threads: int = 1) -> None:
        """`file` is a new path, or the descriptor of a spool."""
        self._lasting = isinstance(file, str)
        self._veiled = _Veiled(file, "x+" if self._lasting else "r+")
        super().__init__(self._veiled)
        self.write_at = self._veiled.write_at  # past the buffer, from any thread
        self._threads = min(threads, MAX_THREADS)
        self._writers = max(min(threads // THREADS_PER_WRITER, MAX_THREADS), 1)
        self._pool = ThreadPoolExecutor(self._writers)
        self._running: deque[Future[None]] = deque()
        self._streams: list[Stream] = []
        self._hashes: dict[int, bytes] = {}  # of the chunks that went out whole, by position

    def stream(self, position: int | None = None) -> Stream:
        """A run of bytes from `position`, or from here. Nothing else may write where it goes."""
        self.flush()
        self._streams.append(Stream(self, self.tell() if position is None else position))
        return self._streams[-1]

    def append_all(self, pieces: Iterable[np.ndarray | bytes]) -> None:
        """The rest of the file."""
        stream = self.stream()
        for piece in pieces:
            stream.append(piece)

    def send(self, position: int, parts: list[memoryview | bytearray]) -> None:
        """Write the `parts`, which lie in one chunk. It waits only if the threads have fallen behind."""
        if self._writers == 1:
            self._write_chunk(position, parts)
            return
        self._running.append(self._pool.submit(self._write_chunk, position, parts))
        while self._running and (len(self._running) > 2 * self._writers or self._running[0].done()):
            self._running.popleft().result()

    def finish(self) -> str:
        """Make it whole, and return its checksum. The position is then its end."""
        for stream in self._streams:
            stream.flush()
        while self._running:
            self._running.popleft().result()
        self.flush()
        length = self.seek(0, os.SEEK_END)
        write_all(self.fileno(), 0, memoryview(self._veiled.head)[:length])
        return checksum(self.fileno(), length, self._threads, self._hashes)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        super().close()

    def _write_chunk(self, position: int, parts: list[memoryview | bytearray]) -> None:
        hashed = xxh3_64()
        stop = position
        for part in parts:
            self.write_at(stop, memoryview(part))
            hashed.update(part)  # afterwards, when it is in the cache
            stop += len(part)
        if stop - position < CHUNK_BYTES:
            return
        self._hashes[position] = hashed.digest()
        if _sync_file_range and self._lasting:
            # Start it on its way to the disk, so that the final sync has little to wait for.
            span = ctypes.c_int64(position), ctypes.c_int64(CHUNK_BYTES)
            _sync_file_range(self.fileno(), *span, SYNC_FILE_RANGE_WRITE)


class Stream:
    """Cuts a run of bytes at the edges of the file's chunks."""

    def __init__(self, draft: Draft, position: int) -> None:
        self.position = position
        self._draft = draft
        self._start = position  # of the parts that wait
        self._parts: list[memoryview | bytearray] = []

    def append(self, piece: np.ndarray | bytes) -> None:
        """The `piece` is written later, so its maker must not fill the same memory again."""
        data = memoryview(piece) if isinstance(piece, bytes) else piece.ravel().view(np.uint8).data
        while data:
            part = data[: CHUNK_BYTES - self.position % CHUNK_BYTES]
            data = data[len(part) :]
            if len(part) >= MIN_VIEW_BYTES:
                self._parts.append(part)
            elif self._parts and isinstance(last := self._parts[-1], bytearray):
                last += part
            else:
                self._parts.append(bytearray(part))
            self.position += len(part)
            if self.position % CHUNK_BYTES == 0:
                self.flush()

    def flush(self) -> None:
        if self._parts:
            self._draft.send(self._start, self._parts)
        self._start = self.position
        self._parts = []


def write_all(descriptor: int, position: int, data: memoryview) -> None:
    """The system may take less than it is given."""
    while data:
        written = os.pwrite(descriptor, data, position)
        data = data[written:]
        position += written
