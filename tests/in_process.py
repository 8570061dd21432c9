"""Running a command in the test's own process, which spares the start of an interpreter."""

import io
import logging

import pytest
from support import command

from fvcli.cli.main import fvcli
from fvcli.errors import FvError, UsageError


def call(*arguments):
    """Returns the command's messages."""
    log = logging.getLogger("fvcli")
    level = log.level
    messages = io.StringIO()
    handler = logging.StreamHandler(messages)
    log.addHandler(handler)
    try:
        fvcli.main(command(*arguments)[1:], standalone_mode=False)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return messages.getvalue()


def refused(*arguments, saying, status=1):
    with pytest.raises(FvError) as caught:
        call(*arguments)
    assert isinstance(caught.value, UsageError) == (status == 2)
    for words in [saying] if isinstance(saying, str) else saying:
        assert words in str(caught.value)
    return str(caught.value)
