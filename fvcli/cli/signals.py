"""Ending by a signal, after tidying up."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


def die(number: int) -> NoReturn:
    """End by the signal itself, which is what make and shells look for."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune to its own signals


@contextmanager
def ending_on_signals(tidy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside, Ctrl-C, SIGTERM and SIGHUP call `tidy` and end the process, with no wait for running tasks."""

    def handle(number: int, _frame: object) -> None:
        tidy()
        die(number)

    earlier = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                earlier[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
