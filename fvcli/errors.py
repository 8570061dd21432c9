"""The failures that fvcli explains to its user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class FvError(ValueError):
    """Bad data or a failed step: what went wrong, where, and what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}".rstrip()


class UsageError(FvError):
    """Options that cannot work, whatever the data."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any error raised inside."""
    try:
        yield
    except FvError as error:
        raise type(error)(f"{place}: {error.cause}", error.remedy) from error


def listing(things: Iterable[object], most: int = 6) -> str:
    """The first few of `things`, for a message."""
    first = [str(thing) for thing in islice(things, most + 1)]
    return ", ".join(first[:most]) + (", ..." if len(first) > most else "")
