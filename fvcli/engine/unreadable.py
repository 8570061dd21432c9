"""--on-error skip for the commands that add over items, which must know the bad ones before they start."""

from __future__ import annotations

from functools import partial

from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item


def drop_unreadable(catalog: Catalog, dims: int, machine: Machine, counts: bool = False) -> None:
    """Under --on-error skip, read every row once and reject the items that fail."""
    if not catalog.skipping:
        return
    blocks = plan.pooled_blocks(plan.whole(catalog.items), dims)
    failures: dict[int, FvError] = {}  # by the item's id
    with machine.executor(task_bytes(dims, 0), catalog.sources) as executor:
        results = over_blocks(executor, partial(_failures, counts), blocks, "check")
        for block, found in zip(blocks, results, strict=True):
            for place, error in found.items():
                failures.setdefault(id(block.spans[place].item), error)

    def check(item: Item) -> None:
        if id(item) in failures:
            raise failures[id(item)]

    catalog.keep(check)


def _failures(counts: bool, block: plan.Block) -> dict[int, FvError]:
    """The errors of the spans that cannot be read, by their places in the block."""
    failures = {}
    for place, pieces in enumerate(block.read(counts)):
        try:
            for _ in pieces:
                pass
        except FvError as error:
            failures[place] = error
    return failures
