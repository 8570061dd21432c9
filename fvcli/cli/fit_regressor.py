from typing import Any

from fvcli.cli.command import argument, command
from fvcli.cli.fit_classifier import HEAD, MODEL, UPSTREAM, write_head
from fvcli.cli.options.input import LABELS, STUDY
from fvcli.cli.options.output import output_group

SURVIVAL = STUDY.without("fold_column")._replace(title="Survival")


@command(
    argument("items", "INPUT"),
    MODEL,
    HEAD.without("balance"),
    output_group("regressor"),
    LABELS.without("exact_labels"),
    SURVIVAL,
    *UPSTREAM,
)
def fit_regressor(**given: Any) -> None:
    """Fit ridge or Cox regression to labelled vectors.

    The labels are numbers. With --event-column or --censored-column they are survival times, and
    the fit is Cox's. With -m, INPUT may also be images or descriptors. The regressor holds all that
    made its vectors, so predict needs no other file.

    Example:
      fvcli fit-regressor slides.fv.h5 --labels cases.csv --label-column days --event-column died
    """
    write_head("regressor", **given)
