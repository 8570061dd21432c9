"""fit-gmm: add the moments of all blocks, re-estimate, repeat."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.core.em import Maximiser
from fvcli.core.fit_options import FitOptions
from fvcli.core.floor import Survey
from fvcli.core.gaussian import GAUSSIANS
from fvcli.core.iteration import advance, conclude, stepped
from fvcli.core.model import Model
from fvcli.core.moments import Moments, total
from fvcli.core.preprocess import Preprocess, principal_axes
from fvcli.engine import plan
from fvcli.engine.cache import Loader
from fvcli.engine.checkpoint import Checkpoint
from fvcli.engine.executor import Executor, Machine, over_blocks, task_bytes
from fvcli.errors import FvError, UsageError
from fvcli.inputs.catalog import Catalog
from fvcli.kinds.moments import write_step
from fvcli.kinds.shards import Shard
from fvcli.output.publish import Output
from fvcli.passes.start import Starter
from fvcli.passes.unreadable import drop_unreadable

log = logging.getLogger("fvcli")
COMPONENTS = 64
USUAL = {"restarts": 1, "max_iter": 100}
TOLERANCE_PER_DIM, MOST_TOLERANCE = 1e-4, 0.005  # nats a row
# Up to this many rows x components x dimensions, care is nearly free: float64, restarts, a tight tolerance.
SMALL_PROBLEM = 200_000
THOROUGH = {"restarts": 8, "max_iter": 500, "tol": 1e-6}
MOST_MODEL_VALUES, MOST_PCA_DIMS = 1 << 26, 8192


@dataclass(frozen=True)
class Fit:
    """A fit's data and its options, with none left open."""

    catalog: Catalog
    spans: list[plan.Span]
    input_dims: int
    options: FitOptions
    init: Model | None
    machine: Machine

    @classmethod
    def of(cls, catalog: Catalog, options: FitOptions, init: Model | None, machine: Machine) -> Fit:
        if init:
            options = _continuing(init, options)
        elif options.adapt is not None:
            raise UsageError("--adapt needs the model to adapt: --init MODEL")
        if init:
            catalog.require_for(init)
        dims = init.input_dims if init else catalog.require(None, options.positions)
        drop_unreadable(catalog, dims, machine)
        catalog.require_rows()
        spans, random = plan.whole(catalog.items), np.random.default_rng([options.seed, 0])
        if options.sample_per_item:
            spans = [part for span in spans for part in plan.sample([span], options.sample_per_item, random)]
        if options.sample:
            spans = plan.sample(spans, options.sample, random)
        rows, k = sum(span.rows for span in spans), options.components or COMPONENTS
        small = rows * k * (options.pca or dims) <= SMALL_PROBLEM
        tol = min(TOLERANCE_PER_DIM * (options.pca or dims), MOST_TOLERANCE)
        defaults: dict[str, Any] = {"components": k, "covariance": "diag", "tol": tol}
        defaults |= THOROUGH if small else USUAL
        defaults |= {} if options.adapt is None else {"max_iter": 1}
        options = replace(
            options, **{name: v for name, v in defaults.items() if getattr(options, name) is None}
        )
        if small and machine.backend.name != "cuda":
            machine = replace(machine, backend=machine.backend.in_double())
        fit = cls(catalog, spans, dims, options, init, machine)
        if rows < k and not init:
            raise FvError(
                f"too few distinct rows: at most {rows}, for {k} components", "Lower -k, or give more data."
            )
        if fit.model_values > MOST_MODEL_VALUES:
            raise FvError(
                f"the model would have {fit.model_values} values; the limit is {MOST_MODEL_VALUES}",
                "Lower -k, or use --pca.",
            )
        if options.pca and not init and not options.pca <= dims <= MOST_PCA_DIMS:
            cause = f"--pca takes data of {options.pca} to {MOST_PCA_DIMS} dimensions, and this has {dims}"
            raise FvError(cause, "Change --pca, or check --layout.")
        return fit

    @property
    def model_values(self) -> int:
        dims = self.options.pca or self.input_dims
        return (self.options.components or 0) * dims * (dims if self.options.covariance == "full" else 1)

    @property
    def blocks(self) -> list[plan.Block]:
        return plan.pooled_blocks(self.spans, self.input_dims)

    def run(self, checkpoint: Checkpoint | None = None) -> Model:
        options, blocks = self.options, self.blocks
        model = checkpoint and checkpoint.model()
        known = model or self.init
        preprocess = known.preprocess if known else self._fit_preprocess(blocks)
        with self._passes(preprocess) as (executor, loader):
            survey = total(over_blocks(executor, partial(_survey, loader), blocks, "read"))
            survey.check()
            model = model or self._start(preprocess, survey, loader)
            while True:
                task = partial(_moments, loader, self.machine.backend.scorer(model.mixture))
                moments = total(over_blocks(executor, task, blocks, f"iteration {len(model.history) + 1}"))
                history = (*model.history, moments.log_likelihood / survey.weight)
                log.debug("iteration %d: log-likelihood %.6f a row", len(model.history), history[-1])
                gain = abs(history[-1] - history[-2]) if len(history) > 1 else np.inf
                converged = gain < (options.tol or 0) and not model.report.get("just_revived")
                if converged or len(history) > (options.max_iter or 0):
                    model = conclude(replace(model, history=history), moments, survey, bool(converged))
                    report = model.report | self.catalog.skip_report
                    return replace(
                        model, report=report, origin=self.catalog.origin, columns=self.catalog.columns
                    )
                model = advance(model, moments, survey, options, self.init)
                if checkpoint and checkpoint.due():
                    checkpoint.save_model(model)

    def write_step(self, shard: Shard, output: Output) -> None:
        """The moments of this shard's blocks under the initial model."""
        if not self.init:
            raise UsageError("--shard on fit-gmm does one EM step from a model: add --init MODEL")
        blocks, sums = self.blocks, None
        if blocks := blocks[plan.share(shard, [block.rows for block in blocks])]:
            with self._passes(self.init.preprocess) as (executor, loader):
                survey = total(over_blocks(executor, partial(_survey, loader), blocks, "read"))
                task = partial(_moments, loader, self.machine.backend.scorer(self.init.mixture))
                sums = total(over_blocks(executor, task, blocks, "moments")), survey
        job = shard.attributes(self.catalog.fingerprint(), double=self.machine.backend.double)
        write_step(output, job, self.init, self.options, sums)

    @contextmanager
    def _passes(self, preprocess: Preprocess) -> Iterator[tuple[Executor, Loader]]:
        backend = self.machine.backend
        prepare = self.init.prepare if self.init and self.options.adapt is not None else preprocess.apply
        with self.machine.executor(
            task_bytes(self.input_dims, 2 * self.model_values), self.catalog.sources
        ) as executor:
            loader = Loader(prepare, backend, backend.cache_room(executor.spare_memory))
            try:
                yield executor, loader
            finally:
                executor.everywhere(loader.release)

    def _fit_preprocess(self, blocks: list[plan.Block]) -> Preprocess:
        options, steps = self.options, Preprocess(self.options.root)
        if options.pca:
            with self.machine.executor(
                task_bytes(self.input_dims, self.input_dims**2), self.catalog.sources
            ) as executor:
                moments = total(over_blocks(executor, partial(_covariance, steps), blocks, "PCA"))
                if not (moments.mass[0] and np.isfinite(moments.scatter).all()):
                    raise FvError("the data has no finite covariance", "Check its scale, and any --weights.")
                steps = Preprocess(options.root, *principal_axes(moments, options.pca, options.whiten))
        return replace(steps, positions=options.positions)

    def _start(self, preprocess: Preprocess, survey: Survey, loader: Loader) -> Model:
        options = self.options
        if self.init:
            return Model(self.init.mixture, preprocess, self.init.constant, options=asdict(options))
        maximise = Maximiser(GAUSSIANS[str(options.covariance)], survey, options.floor)
        with self.machine.local.executor(task_bytes(self.input_dims, 2 * self.model_values)) as executor:
            starter = Starter(
                executor, self.machine.backend, loader.prepare, maximise, options.components or 0
            )
            step = starter.best(self.spans, options.restarts or 1, np.random.default_rng([options.seed, 1]))
        return stepped(Model(step.mixture, preprocess, options=asdict(options)), step, survey)


def _continuing(init: Model, options: FitOptions) -> FitOptions:
    """`options`, with what the initial model settles."""
    if init.mixture.name not in GAUSSIANS:
        raise FvError(f"--init is a {init.mixture.name} model", "Give a Gaussian one.")
    settled = init.settled_options()
    for name, value in settled.items():
        if getattr(options, name) and getattr(options, name) != value:
            raise UsageError(
                f"the --init model has {name} = {value}", "Leave that option out: the model settles it."
            )
    return replace(options, **settled)


def _covariance(steps: Preprocess, block: plan.Block) -> Moments:
    return total(Moments.of_rows(steps.apply(rows, double=True), full=True) for rows in block.batches())


def _survey(loader: Loader, block: plan.Block) -> Survey:
    return total(map(Survey.of, loader.batches(block)))


def _moments(loader: Loader, scorer: Scorer, block: plan.Block) -> Moments:
    return scorer.moments(loader.batches(block))
