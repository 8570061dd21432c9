"""What a job runs on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fvcli import options as choices
from fvcli.cli.command import COUNT, Given, Group, choice, option, size

if TYPE_CHECKING:
    from fvcli.engine.executor import Machine

MACHINE = Group(
    "Machine",
    [
        option("--threads", "[default: the cores that the job may use]", metavar="N", type=COUNT),
        option("--memory", "A limit.  [default: 256M a thread, from 512M]", metavar="SIZE", type=size),
        option("--backend", "auto: native if it was built, else numpy.", type=choice(*choices.BACKENDS)),
        option("--precision", "auto: float32 where that is enough.", type=choice(*choices.PRECISIONS)),
        option("--scheduler", "Run on Dask: an address or a scheduler file.", metavar="ADDRESS"),
    ],
    "running",
    brief=True,
)


def machine_for(running: Given) -> Machine:
    from fvcli.backends import choose_backend
    from fvcli.engine.executor import Machine

    rest = {name: value for name, value in running.items() if name not in ("backend", "precision")}
    backend = choose_backend(running.get("backend", "auto"), running.get("precision", "auto"))
    return Machine(backend=backend, **rest)
