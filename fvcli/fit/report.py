"""The model that a fit or a single EM step ends with, and what is reported of it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fvcli.errors import listing
from fvcli.fit.em import EMResult, require_finite, row_likelihood
from fvcli.fit.floor import Survey
from fvcli.fit.m_step import MapStep, MStep
from fvcli.fit.options import FitOptions
from fvcli.mixture.gaussian import GAUSSIANS, Gaussians
from fvcli.mixture.model import Model, criteria
from fvcli.mixture.moments import Moments

log = logging.getLogger("fvcli")
# With fewer rows than this for each component, a variance is typically off by a third.
MIN_ROWS_PER_COMPONENT = 20


def m_step_for(options: FitOptions, survey: Survey, init: Model | None) -> MStep:
    family = GAUSSIANS[str(options.covariance)]
    if init and options.adapt is not None:
        prior = cast(Gaussians, init.mixture)
        return MapStep(family, survey, options.floor, prior, options.adapt, options.means_only)
    return MStep(family, survey, options.floor)


def with_result(model: Model, result: EMResult, survey: Survey) -> Model:
    """`model`, which has a fit's options and preprocessing, with the mixture that the fit reached."""
    state = result.state
    likelihood = result.moments.log_likelihood
    model = replace(model, mixture=state.trial, history=state.history)
    report = _report(
        model,
        survey,
        rows=result.moments.rows,
        iterations=len(state.history) - 1,
        converged=result.converged,
        floored=state.floored,
        revived=state.revived,
    )
    report |= {"log_likelihood": likelihood, **criteria(likelihood, report["parameters"], survey.weight)}
    return replace(model, report=report)


def after_one_step(init: Model, moments: Moments, survey: Survey) -> Model:
    """The model after the M step, from all the rows' `moments` under `init`, which has the fit's options."""
    require_finite(moments)
    options = FitOptions(**init.options)
    step = m_step_for(options, survey, init)(moments)
    constant = init.constant if options.adapt is not None else constant_columns(survey)
    model = replace(init, mixture=step.mixture, constant=constant, history=(row_likelihood(moments),))
    report = _report(
        model,
        survey,
        rows=moments.rows,
        iterations=1,
        converged=False,
        floored=step.floored,
        revived=step.revived,
    )
    return replace(model, report=report)


def constant_columns(survey: Survey) -> tuple[int, ...]:
    return tuple(np.flatnonzero(survey.constant).tolist())


def _report(model: Model, survey: Survey, **facts: Any) -> dict[str, Any]:
    if _is_adapted(model):
        facts["converged"] = True  # adaptation is whole after its set number of steps
    return facts | {"weight": float(survey.weight), "parameters": model.mixture.length - 1}


def _is_adapted(model: Model) -> bool:
    return model.options.get("adapt") is not None


def announce(model: Model) -> None:
    """Say how the fit went."""
    report = model.report
    mixture = model.mixture
    log.info("%d components in %d dimensions, from %d rows", mixture.components, mixture.dims, report["rows"])
    if steps := _preprocessing(model):
        log.info("the model first applies %s", steps)
    log.info("%s", _outcome(model))
    if "bic" in report:
        figures = report["log_likelihood"], model.history[-1], report["bic"], report["aic"]
        log.info("log-likelihood %.3f (%.4f a row), BIC %.1f, AIC %.1f", *figures)
    else:
        log.info("log-likelihood before this step: %.6f a row", model.history[-1])
    if model.softening:
        log.info("the preset auto softens its vectors: %s", model.softening.summary())
    else:
        log.info("its vectors need no softening")
    if model.constant:
        log.warning("constant columns, which will count for nothing in vectors: %s", listing(model.constant))
    if not _is_adapted(model):
        _warn_of_few_rows(model)


def _preprocessing(model: Model) -> str:
    """As options, since some may have been chosen for the user."""
    steps = model.preprocess
    words = [f"--arcsinh {steps.arcsinh:g}"] if steps.arcsinh else []
    words += ["--root"] * steps.root
    if steps.projection is not None:
        words.append(f"--pca {len(steps.projection)}")
    return " ".join(words)


def _outcome(model: Model) -> str:
    report = model.report
    if _is_adapted(model):
        what = "means" if model.options["means_only"] else "model"
        return f"adapted the {what}, with a relevance factor of {model.options['adapt']:g}"
    mended = f"{report['floored']} variances floored, {report['revived']} components revived"
    if "bic" not in report:
        return f"took one EM step; {mended}"
    state = "converged" if report["converged"] else "not converged"
    return f"{state} after {report['iterations']} iterations; {mended}"


def _warn_of_few_rows(model: Model) -> None:
    mixture = model.mixture
    # A covariance needs more rows than it has columns, or it has no inverse.
    needed = max(MIN_ROWS_PER_COMPONENT, 2 * mixture.dims * mixture.full)
    count = max(model.report["rows"], model.report["weight"])  # a weight is a number of copies
    if count < needed * mixture.components:
        supported = int(count // needed)
        advice = f"give more data, or -k {supported} or less" if supported else "give more data"
        cause = f"too few rows: {count:g} for {mixture.components} components, and each needs about {needed}"
        log.warning("%s. The model will fit them better than new rows; %s", cause, advice)
