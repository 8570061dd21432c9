"""The entry point: errors, signals and messages in one place."""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

import click

from fvcli import __version__
from fvcli.errors import FvError, UsageError

log = logging.getLogger("fvcli")
NAMES = [
    "extract", "evaluate", "fit-gmm", "encode", "kernel", "fit-classifier", "predict", "assign",
    "fit-pca", "reduce", "merge", "mle", "sample", "divergence", "info", "plot",
]  # fmt: skip
COMMANDS = [name for name in NAMES if find_spec(f"fvcli.cli.{name.replace('-', '_')}")]


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        return getattr(import_module(f"fvcli.cli.{name}"), name) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except BrokenPipeError:  # before click turns it into status 1
            _die(signal.SIGPIPE)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="fvcli %(version)s")
def fvcli() -> None:
    """Turn sets of local descriptors into Fisher vectors and Fisher kernels.

    \b
    Example:
      fvcli fit-gmm descriptors.h5
      fvcli encode descriptors.h5 -m descriptors.gmm.h5
      fvcli kernel descriptors.fv.h5 -o gram.npy
    """


class _Prefixed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Names come from files, and must not steer the terminal.
        text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in record.getMessage())
        return f"fvcli: {level}{text}"


def _die(number: int, _frame: object = None) -> NoReturn:
    """Remove unfinished files, then end by the signal itself, which is what make and shells look for."""
    for path in list(getattr(sys.modules.get("fvcli.output.publish"), "unfinished", ())):
        with contextlib.suppress(OSError):
            os.unlink(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune to its own signals


def _fail(message: str, status: int = 1) -> NoReturn:
    if log.isEnabledFor(logging.DEBUG):
        traceback.print_exc()
    log.error("%s", message)
    sys.exit(status)


def main() -> None:
    # fvcli runs its own threads. Left alone, BLAS would start one for every core of the node.
    os.environ.update(
        dict.fromkeys(
            ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
        )
    )
    # Searching the freshly imported modules for cycles, on the way in and out, is a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _die)
    handler = logging.StreamHandler()
    handler.setFormatter(_Prefixed())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        fvcli(prog_name="fvcli")
    except FvError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _fail("out of memory\nLower --memory or --threads, or give the job more.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python fails again as it flushes on the way out
        _fail(str(error))
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}\nThis is a fault in fvcli. Run again with -v to see where.")
