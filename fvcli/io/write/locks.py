"""Locks between processes. The system frees one however its holder ends."""

from __future__ import annotations

import errno
import fcntl
import os
from contextlib import suppress
from typing import IO

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some cluster file systems


def open_or_create(path: str) -> IO[bytes]:
    return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def take_lock(path: str, wait: bool) -> IO[bytes]:
    """Unless it may `wait`, it raises BlockingIOError where another holds the lock.

    Its holder frees it by closing the file, and may remove that first.
    """
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        lock = open_or_create(path)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in NO_LOCKS:
                lock.close()
                raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
                return lock
        lock.close()  # its last holder has just finished, and removed it


def has_writer(path: str) -> bool:
    """Whether a program holds the file's exclusive lock, as HDF5 does while a file is open for writing."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
