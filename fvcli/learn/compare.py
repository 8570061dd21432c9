"""Comparing recipes on held-out items. Whatever is fitted sees only a split's training side."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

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
from fvcli.learn.options import ClassifierOptions
from fvcli.learn.splits import Split, Targets
from fvcli.learn.train import probabilities, train
from fvcli.mixture.model import Model
from fvcli.progress import progress

log = logging.getLogger("fvcli")
C_WITHOUT_FOLDS = 100.0
Figures = dict[str, float | None]


@dataclass(frozen=True)
class Candidate:
    name: str
    fit: FitOptions
    vector: VectorOptions
    classifier: ClassifierOptions
    commands: tuple[str, ...] = ()  # what a user types to run it
    # Mean pooling's model is only an origin, which a classifier's intercepts undo: it can learn nothing.
    fitted_once: bool = False


@dataclass(frozen=True)
class Comparison:
    catalog: Catalog
    targets: Targets
    machine: Machine
    output: Output  # beside which the vectors wait

    def run(self, candidates: list[Candidate], splits: list[Split]) -> dict[str, list[Figures]]:
        """Each candidate's figures on each split."""
        figures: dict[str, list[Figures]] = {candidate.name: [] for candidate in candidates}
        refitted = [candidate for candidate in candidates if not candidate.fitted_once]
        fixed = [candidate for candidate in candidates if candidate.fitted_once]
        with progress("evaluate", len(splits) * len(candidates), "trials") as advance:
            for split in splits:
                training = replace(self.catalog, items=[self.catalog.items[i] for i in split.train])
                for candidate, vectors in self._vectors(refitted, training):
                    figures[candidate.name].append(self._test(candidate, vectors, split))
                    advance(1)
            for candidate, vectors in self._vectors(fixed, self.catalog):
                figures[candidate.name] = [self._test(candidate, vectors, split) for split in splits]
                advance(len(splits))
        return figures

    def _vectors(self, candidates: list[Candidate], training: Catalog) -> Iterator[tuple[Candidate, Vectors]]:
        """The vectors of all the items under each candidate. Those that can share a model or vectors do."""
        sharing: dict[FitOptions, dict[VectorOptions, list[Candidate]]] = defaultdict(dict)
        for candidate in candidates:
            sharing[candidate.fit].setdefault(candidate.vector, []).append(candidate)
        for fit, by_vector in sharing.items():
            model = None
            for vector, alike in by_vector.items():
                with ExitStack() as stack:
                    with located(f"recipe {alike[0].name!r}"):
                        model = model or Fit.of(training, fit, None, self.machine).run()
                        encoder = self._encoder(model, vector, training)
                        vectors = stack.enter_context(
                            encoded(self.catalog, encoder, self.machine, self.output)
                        )
                    yield from ((candidate, vectors) for candidate in alike)

    def _encoder(self, model: Model, options: VectorOptions, training: Catalog) -> Encoder:
        reference = training if options.information == "empirical" else None
        encoder = Encoder.of(model, options, self.machine, reference)
        encoder.check(self.catalog)
        return encoder

    def _test(self, candidate: Candidate, vectors: Vectors, split: Split) -> Figures:
        options = candidate.classifier
        known = self.targets.take(split.train)
        if not options.c and known.rarest()[1] < 2:
            log.warning("a class has too few training items to choose C, so it is %g", C_WITHOUT_FOLDS)
            options = replace(options, c=C_WITHOUT_FOLDS)
        with located(f"recipe {candidate.name!r}"):
            classifier = train(vectors.part(split.train.tolist()), known, options, self.machine)
        chances = probabilities(classifier, vectors.part(split.test.tolist()))
        truth = self.targets.numbers[split.test]
        figures = {
            "accuracy": metrics.accuracy(truth, chances),
            "balanced_accuracy": metrics.balanced_accuracy(truth, chances),
            "auc": metrics.auc(truth, chances),
        }
        if self.targets.groups_have_one_class:
            figures["group_auc"] = metrics.group_auc(truth, chances, self.targets.groups[split.test])
        log.debug(
            "%s: accuracy %.4f at C = %.3g", candidate.name, figures["accuracy"], classifier.report["c"]
        )
        return figures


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
