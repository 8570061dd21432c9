from fvcli.cli.command import Given, argument, command
from fvcli.cli.fit_classifier import HEAD, write_head
from fvcli.cli.options.input import LABELS, STUDY
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import output_group

SURVIVAL = STUDY.without("fold_column")._replace(title="Survival")


@command(
    argument("vectors", "VECTORS"),
    LABELS.without("exact_labels"),
    SURVIVAL,
    HEAD.without("balance"),
    output_group("regressor"),
    MACHINE.only("threads", "memory"),
)
def fit_regressor(vectors: str, training: Given, reading: Given, writing: Given, running: Given) -> None:
    """Fit ridge or Cox regression to labelled vectors.

    The labels are numbers. With --event-column or --censored-column they are survival times, and
    the fit is Cox's. The file also holds all that made the vectors, so predict needs no other.

    Example:
      fvcli fit-regressor slides.fv.h5 --labels cases.csv --label-column days --event-column died
    """
    write_head("regressor", vectors, training, reading, writing, running)
