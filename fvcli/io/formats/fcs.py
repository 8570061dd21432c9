"""Flow and mass cytometry's FCS, through FlowIO: a row for each event, and a column for each channel."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Coded
from fvcli.io.formats.table import Plan, Table
from fvcli.io.source import Source, corrupt

# These say when and how an event was acquired. A model would tell the samples apart by them.
BOOKKEEPING = ("time", "event length", "cell length", "event #", "event number")


class Fcs(Table):
    description = "FCS"
    suffixes = (".fcs",)

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(b"FCS") and head[4:5] == b"." and head[6:10] == b"    "

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        data, events = _load(source)
        detectors = [name.strip() for name in data.pnn_labels]
        names = _names(detectors, [name.strip() for name in data.pns_labels], source)
        aside = [at for at, name in enumerate(detectors) if text.folded(name) in BOOKKEEPING]
        plan = Plan(names, len(names), source.columns, aside)
        for at in set(aside).intersection(plan.unused_at):
            self.note(f"the channel {detectors[at]}")
        if {"spill", "spillover"} & data.text.keys():
            self.note("a spillover matrix that is not applied")
        texts = [Coded.of(map(text.of_value, events[:, at].tolist())) for at in plan.texts_at]
        self.fill(
            plan, [(events[:, plan.numbers_at], texts)], np.dtype("f8" if data.data_type == "D" else "f4")
        )

    def cells(self, columns: list[int], rows: Sequence[int]) -> list[list[str]]:
        events = _load(self.source)[1][np.ix_(rows, columns)]
        return [list(map(text.of_value, column)) for column in events.T.tolist()]


def _load(source: Source) -> tuple[Any, np.ndarray]:
    """The file, and its events on the linear scale: gains and logarithmic amplifiers are undone."""
    from flowio import FlowData
    from flowio.exceptions import MultipleDataSetsError

    try:
        with source.open() as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Many instruments put the data's end one byte too far. The count of events shows any real loss.
            data = FlowData(file, ignore_offset_error=True)
    except MultipleDataSetsError as error:
        raise FvError("it holds several data sets", "Export each as an FCS file of its own.") from error
    if data.events is None or len(data.events) != data.event_count * data.channel_count:
        raise corrupt(f"it does not hold the {data.event_count} events that it claims")
    return data, data.as_array(preprocess=True)


def _names(detectors: list[str], markers: list[str], source: Source) -> list[str]:
    """Each channel by its marker, such as CD45, unless it has none of its own or the user named its detector.

    Files are matched by these names, so two panels on the same detectors do not mix.
    """
    asked = set(map(text.folded, source.columns.named))
    times = Counter(map(text.folded, markers))
    return [
        marker
        if marker and times[text.folded(marker)] == 1 and text.folded(detector) not in asked
        else detector
        for detector, marker in zip(detectors, markers, strict=True)
    ]
