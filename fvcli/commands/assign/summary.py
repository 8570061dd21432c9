"""The closing message of assign."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fvcli.errors import listing
from fvcli.kinds.assignments import Contents, Piece

log = logging.getLogger("fvcli")


class Summary:
    """What it says is gathered as the table goes by."""

    def __init__(self, contents: Contents, components: int) -> None:
        self._contents = contents
        self._sizes = np.zeros(components, int)
        self._classes: Counter[str] = Counter()
        self._probability = 0.0  # of the last item

    def watch(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._sizes += np.bincount(piece["component"], minlength=len(self._sizes))
            for number, probability in zip(piece.get("class", ()), piece.get("probability", ()), strict=True):
                self._classes[self._contents.classes[number]] += 1
                self._probability = probability
            yield piece

    def log(self) -> None:
        items = len(self._contents.names)
        whose = repr(self._contents.names[0]) if items == 1 else f"{items} items"
        used = np.count_nonzero(self._sizes)
        log.info("%d rows of %s, in %d of %d components", self._sizes.sum(), whose, used, len(self._sizes))
        if self._classes and items == 1:
            log.info("contributions to %s, which has probability %.3f", *self._classes, self._probability)
        elif self._classes:
            counts = (f"{label} ({count} items)" for label, count in self._classes.most_common())
            log.info("contributions to %s", listing(counts))
