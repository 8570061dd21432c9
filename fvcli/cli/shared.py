"""Options that several commands take, declared once, and the objects that they describe."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from fvcli.cli.command import COUNT, FILE, POSITIVE, Group, choice, flag, option, shard, size
from fvcli.core import options as choices
from fvcli.errors import UsageError

if TYPE_CHECKING:
    from fvcli.io.catalog import Catalog
    from fvcli.run.encoder import Encoder
    from fvcli.run.executor import Machine

Given = dict[str, Any]

INPUT = Group(
    "Input",
    [
        option("--layout", "The arrays' axes, such as DN, BDN, BDHW or BD.", metavar="AXES"),
        option(
            "--drop-rows",
            "Drop each item's first rows, such as class tokens.",
            metavar="N",
            type=click.IntRange(0),
        ),
        option(
            "--select",
            "Take only items whose names match, or are listed.",
            metavar="GLOB|@LIST",
            multiple=True,
        ),
        option("--names", "Name items by file stem, or by whole path.", type=choice("stem", "path")),
        option("--labels", "A name,label table, or one label a line.", metavar="FILE", type=FILE),
        option("--weights", "Row weights: a dataset, a table's column or a file.", metavar="NAME|FILE"),
        option("--columns", "A table's columns, by name or from 0.", metavar="A,B"),
        option("--label-column", "The table's column of labels.", metavar="C"),
        option("--on-error", "Stop at a bad item, or record it and go on.", type=choice("stop", "skip")),
    ],
    "reading",
)

VECTOR = Group(
    "Vector",
    [
        option(
            "--preset",
            "Sets the options below; each overrides it.  [default: improved]",
            type=choice(*choices.PRESETS),
        ),
        option("--parts", "Any of weights,means,variances.", metavar="LIST"),
        option("--information", "The Fisher information to divide by.", type=choice(*choices.INFORMATIONS)),
        option(
            "--reference",
            "Descriptors for the empirical information.",
            metavar="INPUT",
            multiple=True,
            type=FILE,
        ),
        flag("--diagonal", "Use only the diagonal of the exact or empirical one."),
        option("--pool", "Average or add over an item's rows.", type=choice(*choices.POOLS)),
        option("--power", "Signed power; 0.5 is the square root, 1 is none.", metavar="P", type=POSITIVE),
        option("--norm", "intra: each component, then the whole.", type=choice(*choices.NORMS)),
        option("--pyramid", "Spatial cells as ROWSxCOLUMNS, such as 1x1,3x1.", metavar="LEVELS"),
    ],
    "vector",
)

MACHINE = Group(
    "Machine",
    [
        option("--threads", "[default: the cores that the job may use]", metavar="N", type=COUNT),
        option("--memory", "[default: 512M, or less if the job has less]", metavar="SIZE", type=size),
        option("--backend", "auto: native if it was built, else numpy.", type=choice(*choices.BACKENDS)),
        option("--precision", "auto: float32 where that is enough.", type=choice(*choices.PRECISIONS)),
        option("--scheduler", "Run on Dask: an address or a scheduler file.", metavar="ADDRESS"),
    ],
    "running",
)

SHARD = option("--shard", "Do part I of N, from 0; merge joins the parts.", metavar="I/N", type=shard)
RESUME = flag("--resume", "Keep checkpoints, and carry on from the last one.")


def model_option(help: str, required: bool = True) -> click.Option:
    return option("-m --model", help, metavar="MODEL", type=FILE, required=required)


def machine_for(running: Given) -> Machine:
    from fvcli.backends import choose_backend
    from fvcli.run.executor import Machine

    rest = {name: value for name, value in running.items() if name not in ("backend", "precision")}
    return Machine(
        backend=choose_backend(running.get("backend", "auto"), running.get("precision", "auto")), **rest
    )


def catalog_for(inputs: tuple[str, ...], reading: Given, row_labels: bool = False) -> Catalog:
    from fvcli.io.inputs import InputOptions, open_catalog

    return open_catalog(inputs, InputOptions(**reading), row_labels)


def encoder_for(model: str, vector: Given, reading: Given, machine: Machine) -> Encoder:
    from fvcli.io.models import load_model
    from fvcli.run.encoder import Encoder

    options = choices.vector_options(**{name: value for name, value in vector.items() if name != "reference"})
    axes: Given = {
        name: reading[name] for name in ("layout", "drop_rows", "columns", "label_column") if name in reading
    }
    reference = catalog_for(vector["reference"], axes, row_labels=True) if vector["reference"] else None
    return Encoder.of(load_model(model), options, machine, reference)


def require_whole_run(reading: Given, writing: Given) -> None:
    if reading.get("on_error") == "skip" and "shard" in writing:
        cause = "with --on-error skip, every shard would have to check the whole input"
        raise UsageError(cause, "Leave the bad items out with --select or @LIST.")


def require_unused(reason: str, given: Given, *allowed: str) -> None:
    """An option that would be ignored is an error."""
    for name, value in given.items():
        if value and name not in allowed:
            raise UsageError(f"--{name.replace('_', '-')} {reason}")
