"""Running a command in the test's own process, which spares the start of an interpreter."""

import logging
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager

from fvcli.cli.main import execute


@contextmanager
def redirected(name, number):
    """Both the stream `sys.NAME` and its descriptor go to the file that this yields."""
    stream = getattr(sys, name)
    descriptor = os.dup(number)
    with tempfile.TemporaryFile("a+", errors="backslashreplace") as file:
        os.dup2(file.fileno(), number)
        setattr(sys, name, file)
        try:
            yield file
        finally:
            setattr(sys, name, stream)
            os.dup2(descriptor, number)
            os.close(descriptor)


def in_process(words):
    """What subprocess.run would give for the command line `words`."""
    log = logging.getLogger("fvcli")
    level, handlers = log.level, log.handlers[:]
    with (
        redirected("stdout", 1) as stdout,
        redirected("stderr", 2) as stderr,
        warnings.catch_warnings(record=True) as caught,
    ):
        try:
            execute(words[1:])
        except SystemExit as ending:
            status = ending.code
        finally:
            log.setLevel(level)
            log.handlers[:] = handlers
        for warning in caught:
            if not issubclass(warning.category, DeprecationWarning | ResourceWarning):  # Python hides those
                stderr.write(f"{warning.category.__name__}: {warning.message}\n")
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(words, status, stdout.read(), stderr.read())
