"""A model from one EM iteration to the next, and what is reported of it."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from fvcli.core.em import Maximiser, Step
from fvcli.core.fit_options import FitOptions
from fvcli.core.floor import Survey
from fvcli.core.model import Model, criteria
from fvcli.core.moments import Moments
from fvcli.errors import FvError, listing

log = logging.getLogger("fvcli")


def advance(model: Model, moments: Moments, survey: Survey, options: FitOptions, init: Model | None) -> Model:
    """The model after the M step."""
    if not np.isfinite(moments.log_likelihood):
        raise FvError("some rows are too far from the model for float64", "Rescale the data.")
    maximise = Maximiser(type(model.mixture), survey, options.floor)
    model = replace(model, history=(*model.history, moments.log_likelihood / survey.weight))
    if init and options.adapt is not None:
        return replace(
            model, mixture=maximise.adapt(moments, init.mixture, options.adapt, options.means_only).mixture
        )
    return stepped(model, maximise(moments), survey)


def stepped(model: Model, step: Step, survey: Survey) -> Model:
    revived = model.report.get("revived", 0) + step.revived
    report = {"floored": step.floored, "revived": revived, "just_revived": step.revived}
    return replace(
        model, mixture=step.mixture, constant=tuple(np.flatnonzero(survey.constant).tolist()), report=report
    )


def conclude(model: Model, moments: Moments, survey: Survey, converged: bool) -> Model:
    """`model` with its report. `moments` are the data's under it, or else under the model before it."""
    scored = moments.model == model.mixture.fingerprint
    parameters = model.mixture.length - 1
    report = {
        "rows": moments.rows,
        "iterations": len(model.history) - scored,
        "converged": converged,
        "floored": model.report.get("floored", 0),
        "revived": model.report.get("revived", 0),
        "parameters": parameters,
    }
    if scored:
        report |= {
            "log_likelihood": moments.log_likelihood,
            **criteria(moments.log_likelihood, parameters, survey.weight),
        }
    return replace(model, report=report)


def announce(model: Model) -> None:
    report, mixture = model.report, model.mixture
    outcome = "converged" if report["converged"] else "not converged"
    log.info("%d components in %d dimensions, from %d rows", mixture.components, mixture.dims, report["rows"])
    counts = report["iterations"], report["floored"], report["revived"]
    log.info("%s after %d iterations; %d variances floored, %d components revived", outcome, *counts)
    if "bic" in report:
        figures = report["log_likelihood"], model.history[-1], report["bic"], report["aic"]
        log.info("log-likelihood %.3f (%.4f a row), BIC %.1f, AIC %.1f", *figures)
    else:
        log.info("log-likelihood before this step: %.6f a row", model.history[-1])
    if model.constant:
        log.warning("constant columns, which will count for nothing in vectors: %s", listing(model.constant))
