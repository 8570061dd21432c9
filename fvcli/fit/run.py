"""A fit from beginning to end: the principal axes, a survey of the columns, the start, and EM."""

from __future__ import annotations

import logging
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from fvcli.backends import Backend
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.memory import task_bytes
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError, UsageError
from fvcli.fit.defaults import Effort, with_defaults, with_initial_model
from fvcli.fit.em import EMResult, EMState, row_likelihood, run_em
from fvcli.fit.floor import Survey
from fvcli.fit.m_step import MStep, Step
from fvcli.fit.measure import fit_preprocess, with_softening
from fvcli.fit.options import FitOptions
from fvcli.fit.passes import Passes
from fvcli.fit.report import constant_columns, m_step_for, with_result
from fvcli.fit.shard_file import write_step
from fvcli.fit.start import Starter, start_bytes
from fvcli.fit.subsample import Sampler
from fvcli.io.read.catalog import Catalog
from fvcli.io.shards import Shard
from fvcli.io.write.checkpoint import Checkpoint
from fvcli.io.write.publish import Output
from fvcli.mixture.gaussian import GAUSSIANS, Gaussians
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments
from fvcli.mixture.preprocess import Preprocess

log = logging.getLogger("fvcli")
MAX_MODEL_VALUES = 1 << 26
# Copies of the model's values that a run of EM holds: two mixtures with their factors, the running sum of the
# moments, the next mixture, and the temporaries of each.
MODEL_COPIES = 14
ROUGH_NATS = 1e-3  # about what a rough pass moves a row's log-likelihood by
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
        state, steps = self._resumed(checkpoint)
        with self._passes(plan.pooled_blocks(self.spans, self.input_dims)) as passes:
            steps = steps or (like.preprocess if like else fit_preprocess(passes, options))
            passes.prepare_for(steps, self._adapted)
            # The start's sample takes some of the cache's room for a while.
            survey = passes.survey(reserved=0 if state else self._start_bytes)
            survey.check()
            state = state or EMState.at(self._start(passes, survey))
            m_step = m_step_for(options, survey, self.init)
            result = self._em(passes, state, m_step, checkpoint, steps)
        keeps_columns = self._adapted or not options.max_iter
        constant = self.init.constant if self.init and keeps_columns else constant_columns(survey)
        model = with_result(self._described(Model(result.state.trial, steps, constant)), result, survey)
        model = replace(model, report=model.report | self.catalog.skip_report)
        return replace(model, softening=like.softening) if like else self._softened(model)

    def write_step(self, shard: Shard, output: Output) -> None:
        """The moments of this shard's blocks under the initial model."""
        init = self.init
        if not init:
            raise UsageError("--shard on fit-gmm does one EM step from a model: add --init MODEL")
        sums = None
        if blocks := plan.pooled_blocks(self.spans, self.input_dims, shard):
            with self._passes(blocks) as passes:
                passes.prepare_for(init.preprocess, self._adapted)
                survey = passes.survey()
                sums = passes.moments(cast(Gaussians, init.mixture), "moments"), survey
        job = shard.attributes(self.catalog.fingerprint(), double=self.machine.backend.double)
        model = self._described(Model(init.mixture, init.preprocess, init.constant))
        write_step(output, job, self._softened(model), sums)

    def _resumed(self, checkpoint: Checkpoint | None) -> tuple[EMState | None, Preprocess | None]:
        """Where EM stands and what its rows go through, if a checkpoint or the initial model says."""
        options = self.options
        if saved := checkpoint and checkpoint.load():
            state = EMState.restored(GAUSSIANS[self.effort.covariance], *saved)
            log.info("resuming after iteration %d", len(state.history))
            pca = saved.arrays.get("projection"), saved.arrays.get("origin")
            return state, Preprocess(bool(options.root), *pca, options.positions, options.arcsinh)
        if self.init:
            return EMState.at(Step(cast(Gaussians, self.init.mixture))), self.init.preprocess
        return None, None

    def _passes(self, blocks: list[plan.Block]) -> Passes:
        kind, _ = _classes_for(self.machine.backend)
        return kind(blocks, self.catalog.sources, self.machine, self._task_bytes, self._held)

    def _start(self, passes: Passes, survey: Survey) -> Step:
        random = np.random.default_rng([self.options.seed, 1])
        sample = Sampler(passes, self.effort, survey, self._sample_dtype).draw(random)
        if (weights := sample.first.weights) is not None:
            # A far row weighs less in the sample than any does in the data, and must not count as starved.
            survey = replace(survey, lightest=min(survey.lightest, weights.min()))
        m_step = m_step_for(self.options, survey, None)
        with passes.local_executor(self._start_bytes) as executor:
            _, kind = _classes_for(self.machine.backend)
            starter = kind(executor, self.machine.backend, m_step, self.effort, sample)
            return passes.attempt(lambda: starter.best(self.options.restarts or 1, deepcopy(random)))

    def _em(
        self, passes: Passes, state: EMState, m_step: MStep, checkpoint: Checkpoint | None, steps: Preprocess
    ) -> EMResult:
        has_rough_steps = passes.has_rough_steps(state.trial)

        def e_step(state: EMState) -> Moments:
            iteration = len(state.history)
            if checkpoint and iteration and checkpoint.due():
                _save(checkpoint, state, steps)
            rough = has_rough_steps and self._is_early(state.history)
            moments = passes.moments(state.trial, f"iteration {iteration + 1}", rough)
            log.debug("iteration %d: log-likelihood %.6f a row", iteration, row_likelihood(moments))
            return moments

        def may_stop(state: EMState) -> bool:
            """Not on a model that came from a rough step."""
            return not (has_rough_steps and self._is_early(state.history[:-2]))

        tol, max_iter = self.options.tol or 0, self.options.max_iter or 0
        result = run_em(state, e_step, m_step, tol=tol, max_iter=max_iter, may_stop=may_stop)
        return result.rescored(passes.final(result.state.trial, result.moments))

    def _is_early(self, history: tuple[float, ...]) -> bool:
        """Whether the step after `history` has so far to go that later ones make up for its rounding."""
        tol = self.options.tol or 0
        if self._adapted or len(history) + 2 >= (self.options.max_iter or 0):
            return False
        if len(history) < 2:  # there is no gain to judge by
            return tol >= 10 * ROUGH_NATS
        return history[-1] - history[-2] > 10 * max(tol, ROUGH_NATS)

    def _softened(self, model: Model) -> Model:
        with self.machine.local.executor(self._task_bytes, held=self._held) as executor:
            return with_softening(model, self.catalog, self.options.seed, executor)

    @property
    def _adapted(self) -> Model | None:
        return self.init if self.options.adapt is not None else None

    def _described(self, model: Model) -> Model:
        """With the options, and what is known of the descriptors."""
        known = self.init or model
        return replace(
            model,
            options=self.options.recorded(),
            stages=self.catalog.stages,
            columns=self.catalog.columns or known.columns,
        )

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


def _classes_for(backend: Backend) -> tuple[type[Passes], type[Starter]]:
    if backend.name != "cuda":
        return Passes, Starter
    from fvcli.fit.card import CardPasses, CardStarter

    return CardPasses, CardStarter


def _chosen_spans(catalog: Catalog, options: FitOptions) -> list[plan.Span]:
    spans = plan.whole(catalog.items)
    random = np.random.default_rng([options.seed, 0])
    if options.sample_per_item:
        spans = [part for span in spans for part in plan.sample([span], options.sample_per_item, random)]
    if options.sample:
        spans = plan.sample(spans, options.sample, random)
    return spans


def _save(checkpoint: Checkpoint, state: EMState, steps: Preprocess) -> None:
    values, arrays = state.saved()
    if steps.projection is not None and steps.origin is not None:
        arrays |= {"projection": steps.projection, "origin": steps.origin}
    checkpoint.save(values, arrays)
