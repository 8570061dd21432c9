"""The entry point: errors, signals and messages in one place."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import NoReturn

import click

from fvcli import __version__
from fvcli.cli.signals import die, ending_on_signals
from fvcli.errors import FvError, UsageError
from fvcli.io.write.readable import harmless

log = logging.getLogger("fvcli")
# In the order in which most people need them.
COMMANDS = [
    "evaluate", "predict", "extract", "fit-gmm", "encode", "fit-classifier", "fit-regressor", "kernel",
    "fit-pca", "reduce", "assign", "plot", "info", "merge", "mle", "sample", "divergence",
]  # fmt: skip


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
            die(signal.SIGPIPE)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="fvcli %(version)s")
def fvcli() -> None:
    """Turn images, or sets of local descriptors, into Fisher vectors. Classify and search by them.

    \b
    Example:
      fvcli evaluate photos --folder-labels --save classifier.h5
      fvcli predict new.jpg -m classifier.h5
    """


class _Prefixed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        text = "\n".join(map(harmless, record.getMessage().split("\n")))
        return f"fvcli: {level}{text}"


def _fail(message: str, status: int = 1) -> NoReturn:
    if log.isEnabledFor(logging.DEBUG):
        traceback.print_exc()
    log.error("%s", message)
    sys.exit(status)


def main() -> None:
    # fvcli runs its own threads. Left alone, BLAS would start one for every core of the node.
    for library in ("OPENBLAS_NUM", "MKL_NUM", "OMP_NUM", "VECLIB_MAXIMUM"):
        os.environ[f"{library}_THREADS"] = "1"
    # Searching the freshly imported modules for cycles, on the way in and out, is a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    execute(sys.argv[1:])


def execute(arguments: list[str]) -> None:
    """Run one command line, with its messages on standard error. It ends in SystemExit."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Prefixed())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if not hasattr(signal, "SIGHUP"):  # the first of the POSIX facilities that it needs
        _fail("this system is not supported: fvcli runs on Linux and macOS, and on Windows under WSL")
    try:
        with ending_on_signals():
            fvcli(arguments, prog_name="fvcli")
    except FvError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _fail("out of memory\nLower --memory or --threads, or give the job more.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python fails again as it flushes on the way out
        _fail(str(error))
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}\nThis is a fault in fvcli. Run again with -v to see where.")
