"""Descriptors as Vectors, for a command that needs those only on its way."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fvcli.containers.arrays import Stored
from fvcli.containers.source import Source
from fvcli.engine.executor import Machine
from fvcli.errors import FvError
from fvcli.inputs.catalog import Catalog
from fvcli.kinds.vectors import Vectors
from fvcli.output.publish import Output
from fvcli.output.scratch import unnamed_file
from fvcli.passes.vectorize import Encoder


@contextmanager
def encoded(catalog: Catalog, encoder: Encoder, machine: Machine, output: Output) -> Iterator[Vectors]:
    """A catalog's vectors, in a temporary file beside the output. It has a name only if workers need one."""
    with output.writing(), output.temporary() if machine.scheduler else unnamed_file(output) as file:
        known = len(catalog.skipped)
        for _, piece in encoder.vectors(catalog, encoder.blocks(catalog, catalog.items), machine):
            file.write(piece.data)
        file.flush()
        if machine.scheduler:
            os.fsync(file.fileno())  # or other nodes may not see all of it
        failed = {skipped.name for skipped in catalog.skipped[known:]}
        kept = replace(catalog, items=[item for item in catalog.items if item.name not in failed])
        if not kept.items:
            raise FvError("every item was skipped", "Nothing was written.")
        path = file.name if machine.scheduler else f"/dev/fd/{file.fileno()}"
        source = Source(catalog.sources[0].name, path, file.tell())
        yield Vectors(
            Stored(source, "", (len(kept.items), encoder.recipe.length), encoder.dtype, offset=0),
            np.arange(len(kept.items)),
            kept.names,
            labels=kept.labels,
            groups=kept.groups,
            model=encoder.recipe.model.fingerprint,
            options=encoder.options,
            inputs=kept.fingerprint(),
        )
