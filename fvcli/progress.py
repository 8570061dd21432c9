"""Progress on standard error: a bar on a terminal, an occasional plain line in a log."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

log = logging.getLogger("fvcli")
BAR_DELAY = 0.5  # seconds before a bar appears
LINE_INTERVAL = 30.0  # seconds between lines in a log


@contextmanager
def progress(step: str, total: int, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yields `advance`, a function to call with each amount done."""
    if threading.current_thread() is not threading.main_thread():  # a step inside a task of a larger one
        yield lambda amount: None
        return
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield _Lines(step, total, unit).advance
        return
    from tqdm import tqdm

    rounded = total > 9999  # shown as 1.2M
    with tqdm(
        desc=step, total=total, unit=f" {unit}", unit_scale=rounded, leave=False, delay=BAR_DELAY
    ) as bar:
        yield bar.update


@dataclass
class _Lines:
    step: str
    total: int
    unit: str
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    reported: float = field(default_factory=time.monotonic)

    def advance(self, amount: int) -> None:
        self.done += amount
        now = time.monotonic()
        if self.done and now - self.reported >= LINE_INTERVAL:
            self.reported = now
            rate = self.done / (now - self.started)
            so_far = f"{self.done} of {self.total} {self.unit}"
            log.info(
                "%s: %s, %.3g a second, %d s left", self.step, so_far, rate, (self.total - self.done) / rate
            )
