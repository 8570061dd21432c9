"""The model and the recipe of a vector."""

from __future__ import annotations

import click

from fvcli.cli.command import FILE, POSITIVE, Given, Group, choice, flag, option
from fvcli.core import options as choices

VECTOR = Group(
    "Vector",
    [
        option(
            "--preset",
            "Sets the options below; each overrides it.  [default: auto]",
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
        option("--temperature", "Posteriors follow w p(x)^(1/T).", metavar="T", type=POSITIVE),
        option("--pool", "Average or add over an item's rows.", type=choice(*choices.POOLS)),
        option("--power", "Signed power; 0.5 is the square root, 1 is none.", metavar="P", type=POSITIVE),
        option("--norm", "intra: each component, then the whole.", type=choice(*choices.NORMS)),
        option("--pyramid", "Spatial cells as ROWSxCOLUMNS, such as 1x1,3x1.", metavar="LEVELS"),
    ],
    "vector",
)


def model_option(help: str, required: bool = True) -> click.Option:
    return option("-m --model", help, metavar="MODEL", type=FILE, required=required)


def recipe_options(vector: Given) -> choices.VectorOptions:
    return choices.vector_options(**{name: value for name, value in vector.items() if name != "reference"})
