"""Reading an array along an axis that its storage does not follow.

Items are read one after another. Where each stored chunk holds a little of many items, or the items are
interleaved as in Fortran order, reading one costs as much as reading them all, and the whole takes quadratic
time. So a *band* of neighbouring items is read once, and copied to TMPDIR with each item's bytes together.
"""

from __future__ import annotations

import math
import os
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fvcli.io.arrays import Index, Stored, read_plain
from fvcli.io.containers import HELD, read
from fvcli.io.source import Spool

MIN_BAND_BYTES = 32 << 20
TILE_BYTES = 4 << 20
CACHED_BYTES = 1 << 20  # chunks of this size in all stay in HDF5's own cache, even with several readers
LONG_RUN = 1024  # values: a run of this many is worth a system call

_copying = threading.Lock()


class Band(NamedTuple):
    spool: Spool  # the copy lasts as long as this
    copy: Stored  # with the band's axis first


def read_along(stored: Stored, index: Index, axis: int, singly: bool) -> np.ndarray:
    """Part of an array that is read in turn along `axis`; `singly` if only a few steps at a time."""
    length = 0 if index == stored.whole or stored.problem else _band_length(stored, axis, singly)
    wanted = index[axis]
    if not length or wanted.start == wanted.stop:
        return read(stored, index)
    parts = []
    for start in range(wanted.start // length * length, wanted.stop, length):
        stop = min(start + length, stored.shape[axis])
        with _copying:
            band = _band(stored, axis, start, stop)
        within = slice(max(wanted.start, start) - start, min(wanted.stop, stop) - start)
        parts.append(read_plain(band.copy, (within, *index[:axis], *index[axis + 1 :])))
    return np.moveaxis(parts[0] if len(parts) == 1 else np.concatenate(parts), 0, axis)


def _band_length(stored: Stored, axis: int, singly: bool) -> int:
    """How many steps along `axis` make a band, or 0 if the array reads well as it lies."""
    step_bytes = stored.size // stored.shape[axis] * stored.dtype.itemsize
    if stored.chunks:
        least = stored.chunks[axis]
        touched = least * step_bytes  # by reading one step
        one_chunk = math.prod(stored.chunks) * stored.dtype.itemsize
        scattered = least > 1 and touched > max(CACHED_BYTES, one_chunk)
    else:
        least = LONG_RUN
        run = math.prod(stored.shape[:axis] if stored.fortran else stored.shape[axis + 1 :])
        scattered = singly and run < 16 and run * stored.dtype.itemsize < step_bytes
    return least * math.ceil(MIN_BAND_BYTES / (least * step_bytes)) if scattered else 0


@lru_cache(maxsize=8 + 2 * (os.cpu_count() or 1))  # each thread may be in a band of its own
def _band(stored: Stored, axis: int, start: int, stop: int) -> Band:
    """Steps `start` to `stop` of `axis`, copied in tiles that are cut across the first other axis."""
    across = 1 if axis == 0 else 0
    shape = (stop - start, *stored.shape[:axis], *stored.shape[axis + 1 :])
    chunk = stored.chunks[across] if stored.chunks else 1  # a tile holds whole chunks, so each is read once
    chunk_bytes = chunk * math.prod(shape) // shape[1] * stored.dtype.itemsize
    width = chunk * max(TILE_BYTES // chunk_bytes, 1)
    spool = Spool(stored.source.name)
    index = list(stored.whole)
    index[axis] = slice(start, stop)
    for first in range(0, shape[1], width):
        index[across] = slice(first, min(first + width, shape[1]))
        tile = np.ascontiguousarray(np.moveaxis(read(stored, tuple(index)), axis, 0))
        for step, values in enumerate(tile):
            spool.write(values.tobytes(), (step * shape[1] + first) * values[0].nbytes)
    return Band(spool, Stored(spool.source, "", shape, tile.dtype, offset=0))


HELD.append(_band)
