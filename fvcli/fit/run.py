"""fit-gmm's passes over the data: principal axes, a survey of the columns, and then one for each EM step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.cache import Loader
from fvcli.engine.executor import Executor, Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError, UsageError
from fvcli.fit.defaults import Effort, with_defaults, with_initial_model
from fvcli.fit.em import Ascent, row_likelihood
from fvcli.fit.floor import Survey
from fvcli.fit.m_step import Step
from fvcli.fit.measure import fit_preprocess, with_softening
from fvcli.fit.options import FitOptions
from fvcli.fit.report import at_summit, constant_columns, maximiser_for
from fvcli.fit.shard_file import write_step
from fvcli.fit.start import Starter, start_bytes
from fvcli.fit.subsample import Sampler
from fvcli.io.read.catalog import Catalog
from fvcli.io.shards import Shard
from fvcli.io.write.checkpoint import Checkpoint
from fvcli.io.write.publish import Output
from fvcli.mixture.gaussian import GAUSSIANS, Gaussians
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess

log = logging.getLogger("fvcli")
MAX_MODEL_VALUES = 1 << 26
# Copies of the model's values that an ascent holds: two mixtures with their factors, the running sum of the
# moments, the next mixture, and the temporaries of each.
MODEL_COPIES = 14
SCORER_BYTES = 12 << 20  # a scorer's own tiles


@dataclass(frozen=True)
class Fit:
    """A fit's data and its options, with none left open."""

    catalog: Catalog
    spans: list[plan.Span]
    input_dims: int
    options: FitOptions
    effort: Effort
    init: Model | None
    machine: Machine

    @classmethod
    def of(cls, catalog: Catalog, options: FitOptions, init: Model | None, machine: Machine) -> Fit:
        if init:
            options = with_initial_model(options, init)
            init.check(catalog)
        elif options.adapt is not None:
            raise UsageError("--adapt needs the model to adapt: --init MODEL")
        input_dims = init.input_dims if init else catalog.require(None, options.positions)
        drop_unreadable(catalog, input_dims, machine)
        catalog.require_rows()
        return cls.on(catalog, _chosen_spans(catalog, options), input_dims, options, machine, init)

    @classmethod
    def on(
        cls,
        catalog: Catalog,
        spans: list[plan.Span],
        input_dims: int,
        options: FitOptions,
        machine: Machine,
        init: Model | None = None,
    ) -> Fit:
        """For `spans` of a catalog that has been checked."""
        rows = sum(span.rows for span in spans)
        options, effort = with_defaults(options, catalog.stages, rows, input_dims)
        if effort.needs_float64:
            machine = replace(machine, backend=machine.backend.in_double())
        fit = cls(catalog, spans, input_dims, options, effort, init, machine)
        fit._check_size()
        return fit

    def run(self, checkpoint: Checkpoint | None = None, like: Model | None = None) -> Model:
        """`like` is a fit of another size to these rows, whose preprocessing and softening it shares."""
        options = self.options
        preprocess = like.preprocess if like else None
        ascent = None
        if saved := checkpoint and checkpoint.load():
            ascent = Ascent.restored(GAUSSIANS[self.effort.covariance], *saved)
            pca = saved.arrays.get("projection"), saved.arrays.get("origin")
            preprocess = Preprocess(bool(options.root), *pca, options.positions, options.arcsinh)
            log.info("resuming after iteration %d", len(ascent.history))
        elif self.init:
            ascent = Ascent.at(Step(cast(Gaussians, self.init.mixture)))
            preprocess = self.init.preprocess
        steps = preprocess or fit_preprocess(
            self.catalog, self.blocks, self.input_dims, options, self.machine
        )

        with self._passes(steps) as (executor, loader):
            # The start's sample takes some of the cache's room for a while.
            early = loader if ascent else replace(loader, room=max(loader.room - self._start_bytes, 0))
            survey = total(over_blocks(executor, partial(_survey, early), self.blocks, "read"))
            survey.check()
            ascent = ascent or Ascent.at(self._start(steps, survey, executor))

            def score(ascent: Ascent) -> Moments:
                iteration = len(ascent.history)
                if checkpoint and iteration and checkpoint.due():
                    _save(checkpoint, ascent, steps)
                task = partial(_moments, loader, self.machine.backend.scorer(ascent.trial))
                moments = total(over_blocks(executor, task, self.blocks, f"iteration {iteration + 1}"))
                log.debug("iteration %d: log-likelihood %.6f a row", iteration, row_likelihood(moments))
                return moments

            maximise = maximiser_for(options, survey, self.init)
            summit = ascent.climb(
                score, maximise, tolerance=options.tol or 0, most_steps=options.max_iter or 0
            )
            keeps_columns = options.adapt is not None or not options.max_iter
            constant = self.init.constant if self.init and keeps_columns else constant_columns(survey)
            model = at_summit(self._described(Model(summit.ascent.trial, steps, constant)), summit, survey)
        model = replace(model, report=model.report | self.catalog.skip_report)
        if like:
            return replace(model, softening=like.softening)
        return with_softening(model, self.catalog, options.seed)

    def write_step(self, shard: Shard, output: Output) -> None:
        """The moments of this shard's blocks under the initial model."""
        init = self.init
        if not init:
            raise UsageError("--shard on fit-gmm does one EM step from a model: add --init MODEL")
        sums = None
        if blocks := self.blocks[plan.share(shard, [block.rows for block in self.blocks])]:
            with self._passes(init.preprocess) as (executor, loader):
                survey = total(over_blocks(executor, partial(_survey, loader), blocks, "read"))
                task = partial(_moments, loader, self.machine.backend.scorer(init.mixture))
                sums = total(over_blocks(executor, task, blocks, "moments")), survey
        job = shard.attributes(self.catalog.fingerprint(), double=self.machine.backend.double)
        model = self._described(Model(init.mixture, init.preprocess, init.constant))
        write_step(output, job, with_softening(model, self.catalog, self.options.seed), sums)

    @cached_property
    def blocks(self) -> list[plan.Block]:
        return plan.pooled_blocks(self.spans, self.input_dims)

    def _described(self, model: Model) -> Model:
        """With the options, and what is known of the descriptors."""
        known = self.init or model
        return replace(
            model,
            options=asdict(self.options),
            stages=self.catalog.stages,
            columns=self.catalog.columns or known.columns,
        )

    def _start(self, steps: Preprocess, survey: Survey, readers: Executor) -> Step:
        backend = self.machine.backend
        random = np.random.default_rng([self.options.seed, 1])
        prepare = partial(steps.apply, double=backend.double)
        sampler = Sampler(self.spans, self.input_dims, prepare, self.effort, survey, self._sample_dtype)
        with self.machine.local.executor(self._task_bytes, held=self._held + self._start_bytes) as local:
            sample = sampler.draw(local, readers, random)
            # A far row weighs less in the sample than any does in the data, and must not count as starved.
            weights = sample.first.weights
            survey = (
                survey if weights is None else replace(survey, lightest=min(survey.lightest, weights.min()))
            )
            starter = Starter(local, backend, maximiser_for(self.options, survey, None), self.effort, sample)
            return starter.best(self.options.restarts or 1, random)

    @contextmanager
    def _passes(self, steps: Preprocess) -> Iterator[tuple[Executor, Loader]]:
        backend = self.machine.backend
        prepare: Callable[[Rows, bool], Rows] = steps.apply
        if self.init and self.options.adapt is not None:
            prepare = self.init.prepare  # an adapted model keeps the columns that were constant as they are
        with self.machine.executor(self._task_bytes, self.catalog.sources, held=self._held) as executor:
            loader = Loader(prepare, backend, backend.cache_room(executor.spare_memory))
            try:
                yield executor, loader
            finally:
                executor.everywhere(loader.release)

    def _check_size(self) -> None:
        effort = self.effort
        if effort.rows < effort.components and not self.init:
            cause = f"too few distinct rows: at most {effort.rows}, for {effort.components} components"
            raise FvError(cause, "Lower -k, or give more data.")
        if self._model_values > MAX_MODEL_VALUES:
            cause = f"the model would have {self._model_values} values; the limit is {MAX_MODEL_VALUES}"
            raise FvError(cause, "Lower -k, or use --pca.")
        self.machine.admit(self._held + (0 if self.init else self._start_bytes), self._task_bytes)

    @property
    def _model_values(self) -> int:
        """In its variances or covariances."""
        effort = self.effort
        return effort.components * effort.dims * (effort.dims if effort.covariance == "full" else 1)

    @property
    def _held(self) -> int:
        return 8 * MODEL_COPIES * self._model_values

    @property
    def _task_bytes(self) -> int:
        result_values = self._model_values + self.effort.components * self.effort.dims
        return task_bytes(self.input_dims, result_values) + SCORER_BYTES

    @cached_property
    def _sample_dtype(self) -> np.dtype:
        """float32, unless the rows or the backend need float64."""
        stored = {span.item.fields.descriptors.array.dtype for span in self.spans if span.rows}
        wide = any(dtype.itemsize > (4 if dtype.kind == "f" else 2) for dtype in stored)
        return np.dtype(np.float64 if wide or self.machine.backend.double else np.float32)

    @property
    def _start_bytes(self) -> int:
        return start_bytes(self.effort, self._sample_dtype.itemsize)


def _chosen_spans(catalog: Catalog, options: FitOptions) -> list[plan.Span]:
    spans = plan.whole(catalog.items)
    random = np.random.default_rng([options.seed, 0])
    if options.sample_per_item:
        spans = [part for span in spans for part in plan.sample([span], options.sample_per_item, random)]
    if options.sample:
        spans = plan.sample(spans, options.sample, random)
    return spans


def _save(checkpoint: Checkpoint, ascent: Ascent, steps: Preprocess) -> None:
    state, arrays = ascent.saved()
    if steps.projection is not None and steps.origin is not None:
        arrays |= {"projection": steps.projection, "origin": steps.origin}
    checkpoint.save(state, arrays)


def _survey(loader: Loader, block: plan.Block) -> Survey:
    return total(map(Survey.of, loader.pieces(block)))


def _moments(loader: Loader, scorer: Scorer, block: plan.Block) -> Moments:
    return scorer.moments(loader.pieces(block))
