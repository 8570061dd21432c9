"""A file of pairs: a query and one of its right answers on each line."""

from __future__ import annotations

import logging

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io import text
from fvcli.io.read.files import Files
from fvcli.io.read.label_table import Names
from fvcli.io.source import reading

log = logging.getLogger("fvcli")


def read_answers(files: Files, path: str, queries: list[str], candidates: list[str]) -> list[np.ndarray]:
    """For each of the `queries`, the places among the `candidates` that the file pairs it with."""
    source = files.find(path)
    known_queries = Names(queries)
    known_candidates = Names(candidates)
    columns = {text.composed(name): column for column, name in enumerate(candidates)}
    answers: dict[str, set[int]] = {text.composed(name): set() for name in queries}
    unmatched = []
    with reading(source.name):
        _, rows = text.all_rows(source)
        for line, cells in rows:
            asking = known_queries.named_by(cells[0])
            if asking and len(cells) != 2:
                remedy = "Put one pair on each line, and quote a name that holds a space."
                raise FvError(f"line {line} has {len(cells)} names, not 2", remedy)
            answering = known_candidates.named_by(cells[-1])
            if asking and answering:
                for query in asking:
                    answers[query].update(columns[name] for name in answering)
            else:
                unmatched.append(line)
        if not any(answers.values()):
            remedy = f"The queries are named {listing(queries, 2)}, and the others {listing(candidates, 2)}"
            raise FvError("none of its lines names a query and then an item that is searched", remedy)
    if unmatched:
        remark = "%s: %d lines do not name a query and then an answer, and are left out: %s"
        log.warning(remark, source.name, len(unmatched), listing(unmatched))
    return [np.array(sorted(answers[text.composed(name)]), np.int64) for name in queries]
