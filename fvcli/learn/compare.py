"""Comparing recipes on held-out items. Whatever is fitted sees only a split's training side."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fvcli.encode.encoder import Encoder
from fvcli.encode.options import VectorOptions
from fvcli.encode.run import encoded
from fvcli.encode.vectors import Vectors
from fvcli.engine.executor import Machine
from fvcli.errors import located
from fvcli.fit.options import FitOptions
from fvcli.fit.run import Fit
from fvcli.io.read.catalog import Catalog
from fvcli.io.write.publish import Output
from fvcli.learn import metrics
from fvcli.learn.head import Head
from fvcli.learn.losses import Figures
from fvcli.learn.options import HeadOptions
from fvcli.learn.predict import head_scores
from fvcli.learn.splits import Split
from fvcli.learn.targets import Targets
from fvcli.learn.train import fit_head, train
from fvcli.mixture.base import softmax
from fvcli.progress import progress

log = logging.getLogger("fvcli")
C_WITHOUT_FOLDS = 100.0


@dataclass(frozen=True)
class Candidate:
    name: str
    fit: FitOptions
    vector: VectorOptions
    head: HeadOptions
    commands: tuple[str, ...] = ()  # what a user types to run it

    @property
    def fitted_once(self) -> bool:
        """Whether one model serves every split. Mean pooling does not use its model, so nothing can leak."""
        return self.vector.mean


def candidate_vectors(
    catalog: Catalog, training: Catalog, candidates: list[Candidate], machine: Machine, output: Output
) -> Iterator[tuple[Candidate, Vectors]]:
    """The vectors of `catalog` under each candidate, fitted on `training`. Each is valid until the next.

    Candidates that can share a model or vectors do. The vectors wait beside `output`.
    """
    sharing: dict[FitOptions, dict[VectorOptions, list[Candidate]]] = defaultdict(dict)
    for candidate in candidates:
        sharing[candidate.fit].setdefault(candidate.vector, []).append(candidate)
    for fit, by_vector in sharing.items():
        model = None
        for options, alike in by_vector.items():
            with ExitStack() as stack:
                with located(f"recipe {alike[0].name!r}"):
                    model = model or Fit.of(training, fit, None, machine).run()
                    reference = training if options.information == "empirical" else None
                    encoder = Encoder.of(model, options, machine, reference)
                    encoder.check(catalog)
                    vectors = stack.enter_context(encoded(catalog, encoder, machine, output))
                yield from ((candidate, vectors) for candidate in alike)


class Trial(NamedTuple):
    """The work that follows from one model on one split."""

    items: Catalog | Vectors
    candidates: list[Candidate]
    split: Split


class Outcome(NamedTuple):
    """Of one candidate on one split."""

    figures: Figures
    scores: np.ndarray | None  # of its test items


@dataclass(frozen=True)
class Comparison:
    items: Catalog | Vectors  # of vectors, only the head is left to fit
    targets: Targets
    output: Output  # beside which vectors wait
    keeps_scores: bool = False
    scores_groups: bool = False  # whether there is an AUC by group

    def run(
        self, candidates: list[Candidate], splits: list[Split], machine: Machine
    ) -> dict[str, list[Outcome]]:
        """Each candidate's outcome on each split."""
        with ExitStack() as stack:
            sharing: dict[FitOptions, list[Candidate]] = defaultdict(list)
            starts: list[tuple[Catalog | Vectors, list[Candidate]]] = []
            for candidate in candidates:
                if candidate.fitted_once:
                    made = self._vectors(self.items, [candidate], splits[0].train, machine)
                    starts.append((next(stack.enter_context(closing(made)))[1], [candidate]))
                else:
                    sharing[candidate.fit].append(candidate)
            # The long trials go first, and the short ones fill the threads that those leave idle.
            starts = [*((self.items, alike) for alike in sharing.values()), *starts]
            trials = [Trial(items, alike, split) for items, alike in starts for split in splits]
            with progress("evaluate", len(trials), "trials") as advance:
                by_trial = machine.side_by_side(partial(self._trial, advance), trials)
        return {
            candidate.name: [found[candidate.name] for found in by_trial if candidate.name in found]
            for candidate in candidates
        }

    def fit_all(self, candidate: Candidate, machine: Machine) -> Head:
        """Its whole pipeline, fitted on all the items.

        The folds that choose C share a mixture that saw them all, so their figure is not that of new items,
        and on a small study it is far lower. The comparison's own figure stands in its place.
        """
        regression = not self.targets.loss.class_names
        options = _with_c(candidate.head, self.targets)
        everything = np.arange(len(self.targets.loss))
        (head,) = [
            fit_head(vectors, regression, options, machine, with_figures=False)
            for _, vectors in self._vectors(self.items, [candidate], everything, machine)
        ]
        return head

    def _trial(self, advance: Callable[[int], object], machine: Machine, trial: Trial) -> dict[str, Outcome]:
        outcomes = {
            candidate.name: self._test(candidate, vectors, trial.split, machine)
            for candidate, vectors in self._vectors(trial.items, trial.candidates, trial.split.train, machine)
        }
        advance(1)
        return outcomes

    def _vectors(
        self, items: Catalog | Vectors, candidates: list[Candidate], training: np.ndarray, machine: Machine
    ) -> Generator[tuple[Candidate, Vectors]]:
        if isinstance(items, Vectors):
            yield from ((candidate, items) for candidate in candidates)
        else:
            yield from candidate_vectors(items, take_items(items, training), candidates, machine, self.output)

    def _test(self, candidate: Candidate, vectors: Vectors, split: Split, machine: Machine) -> Outcome:
        known = self.targets.take(split.train)
        with located(f"recipe {candidate.name!r}"):
            head = train(vectors.part(split.train), known, _with_c(candidate.head, known), machine)
        scores = head_scores(head, vectors.part(split.test), machine)
        tested = self.targets.take(split.test)
        figures = tested.loss.figures(scores)
        if self.scores_groups:
            figures["group_auc"] = metrics.group_auc(tested.loss.strata, softmax(scores)[0], tested.groups)
        log.debug("%s: %s at C = %.3g", candidate.name, figures, head.report["c"])
        return Outcome(figures, scores if self.keeps_scores else None)


def take_items(catalog: Catalog, places: np.ndarray) -> Catalog:
    return replace(catalog, items=[catalog.items[place] for place in places])


def _with_c(options: HeadOptions, targets: Targets) -> HeadOptions:
    """With a C, if there are too few items for cross-validation to choose one."""
    available, words = targets.rarest()
    if options.c or available >= 2:
        return options
    log.warning("in training, %s, too few to choose C, so it is %g", words, C_WITHOUT_FOLDS)
    return replace(options, c=C_WITHOUT_FOLDS)


def summary(by_split: list[Figures], independent: int) -> dict[str, object]:
    """Each figure's mean over the splits, and its standard error. Only so many splits are `independent`."""
    means: Figures = {}
    errors: Figures = {}
    for name in by_split[0]:
        values = [value for figures in by_split if (value := figures[name]) is not None]
        count = min(len(values), independent)
        means[name] = float(np.mean(values)) if values else None
        errors[name] = float(np.std(values, ddof=1) / np.sqrt(count)) if count > 1 else None
    return {**means, "standard_errors": errors}


@contextmanager
def each_message_once() -> Iterator[None]:
    """Every split would repeat the same warnings."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        key = record.msg if record.levelno >= logging.WARNING else record.getMessage()
        new = key not in seen or record.levelno == logging.DEBUG
        seen.add(key)
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
