"""Progress on standard error: a bar on a terminal, an occasional plain line in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("fvcli")
BAR_DELAY, LINE_INTERVAL = 0.5, 30.0  # seconds


@contextmanager
def progress(step: str, total: int, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each amount done."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(
            desc=step, total=total, unit=f" {unit}", unit_scale=total > 9999, leave=False, delay=BAR_DELAY
        ) as bar:
            yield bar.update
        return
    started = reported = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, reported
        done, now = done + amount, time.monotonic()
        if done and now - reported >= LINE_INTERVAL:
            reported, rate = now, done / (now - started)
            log.info(
                "%s: %d of %d %s, %.3g a second, %d s left",
                step,
                done,
                total,
                unit,
                rate,
                (total - done) / rate,
            )

    yield advance
