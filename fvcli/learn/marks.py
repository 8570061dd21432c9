"""Knowing an item again by a hash of its vector: its copies in a study, and what a head was trained on."""

from __future__ import annotations

from hashlib import blake2b, sha256

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.engine.contents import SHORT, Contents, as_mark
from fvcli.engine.executor import Machine

SAMPLED_VALUES = 256


def vector_marks(vectors: Vectors, machine: Machine) -> tuple[list[int], Contents]:
    """For each item, a mark of its name with some of its values; and its contents."""
    named: list[int] = []
    unnamed: list[int] = []
    with machine.local.executor(piece_bytes(vectors)) as executor:
        for own_named, own_unnamed in executor.map(_part_marks, vectors.parts(vectors.piece_items)):
            named += own_named
            unnamed += own_unnamed
    short = np.full(len(named), vectors.length < SHORT)
    if vectors.counts is not None:
        short |= vectors.counts == 1  # a table's row has a long vector, and ties all the same
    return named, Contents(unnamed, short)


def _part_marks(part: Vectors) -> tuple[list[int], list[int]]:
    (values,) = part.pieces()
    samples = values[:, :: max(part.length // SAMPLED_VALUES, 1)].astype("<f8")
    named = [
        as_mark(blake2b(name.encode() + sample.tobytes(), digest_size=8).digest())
        for name, sample in zip(part.names, samples, strict=True)
    ]
    return named, [as_mark(sha256(row.data).digest()) for row in np.ascontiguousarray(values)]


def piece_bytes(vectors: Vectors) -> int:
    """The memory of a task on such a piece, which may have a few copies in float64."""
    return 32 * vectors.piece_items * vectors.length
