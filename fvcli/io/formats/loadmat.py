"""SciPy's loadmat, run in a process of its own, because a damaged file can make it crash.

One helper serves all the files. The pickles here pass between fvcli and that helper; none comes from a file.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import pickle
import resource
import signal
import subprocess
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

from fvcli.errors import FvError
from fvcli.io.source import MachineError, Source, corrupt

MAX_INFLATION = 4096  # bytes in memory for a byte in the file: deflate gives 1,000, and loading copies
TOO_LARGE = "Files of this version are loaded whole. If it is sound, save it with -v7.3, which streams."


def load_apart(source: Source) -> tuple[int, dict[str, Any]]:
    """The file's version, and its variables."""
    helper = _helper(os.getpid())
    assert helper.stdin and helper.stdout
    with source.open() as file:
        request = (file.read() if source.spooled else source.path, source.size)
    try:
        pickle.dump(request, helper.stdin)
        helper.stdin.flush()
        reply = pickle.load(helper.stdout)
    except BaseException as error:  # whatever stopped us, the helper's next reply would be the wrong one
        _helper.cache_clear()
        helper.terminate()
        if not isinstance(error, EOFError | pickle.UnpicklingError | BrokenPipeError):
            raise
        if -helper.wait() in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL):
            raise corrupt("SciPy crashed on it") from error
        raise MachineError(
            "the process that loads it ended, perhaps for lack of memory", TOO_LARGE
        ) from error
    if isinstance(reply, FvError):
        raise reply
    return reply


@cache
def _helper(owner: int) -> subprocess.Popen[bytes]:
    """One for each `owner`, since a forked process must not share its parent's."""
    program = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__}; {__name__}.serve()"
    command = [sys.executable, "-c", program, *sys.path]
    helper = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    atexit.register(helper.kill)
    return helper


def serve() -> None:
    """Answer requests until standard input closes, which raises EOFError."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        pickle.dump(_load(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer, protocol=5)
        sys.stdout.buffer.flush()


def _load(path_or_bytes: str | bytes, size: int) -> tuple[int, dict[str, Any]] | FvError:
    from scipy.io import matlab

    file = path_or_bytes if isinstance(path_or_bytes, str) else io.BytesIO(path_or_bytes)
    # A damaged shape would have SciPy fill all the memory there is.
    with contextlib.suppress(ValueError):
        most = (1 << 30) + MAX_INFLATION * size
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    try:
        variables = {name: value for name, value in matlab.loadmat(file).items() if not name.startswith("__")}
        if any(getattr(value, "dtype", None) == "u1" for value in variables.values()):
            for name, _, matlab_class in matlab.whosmat(file):  # loadmat gives a logical as uint8
                if matlab_class == "logical":
                    variables[name] = variables[name].astype(bool)
        for name, value in variables.items():
            if isinstance(value, matlab.MatlabObject):  # pickling loses the name of its class
                variables[name] = SimpleNamespace(classname=value.classname)
        return 4 + matlab.matfile_version(file)[0], variables
    except MemoryError:
        return FvError("it is corrupt, or too large for the memory here", TOO_LARGE)
    except Exception as error:
        return corrupt(error)
