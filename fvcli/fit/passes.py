"""The passes over a fit's rows, block by block, on threads or on Dask's workers. card.py has a GPU's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.cache import Loader
from fvcli.engine.executor import Executor, Machine, over_blocks, total_over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.fit.floor import Survey
from fvcli.fit.kmeans import weights_of
from fvcli.io.source import Source
from fvcli.mixture.gaussian import Gaussians
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess

Result = TypeVar("Result")
# How many D x D matrices exist at once: in the running sum, and in a task and its queue.
SUM_MATRICES = 2
TASK_MATRICES = 4
MAX_PROBED_BLOCKS = 64  # a probe holds the GIL, and more of them tell the floor nothing new
PIECES_AT_ONCE = 4  # whose sums become moments together, which holds the GIL too


class Passes(ExitStack):
    """A context, which keeps prepared rows from one pass to the next. `prepare_for` precedes the survey."""

    def __init__(
        self, blocks: list[plan.Block], sources: list[Source], machine: Machine, task_bytes: int, held: int
    ) -> None:
        super().__init__()
        self.blocks = blocks
        self.spans = [span for block in blocks for span in block.spans]
        self.input_dims = self.spans[0].item.dims
        self.machine = machine
        self.task_bytes = task_bytes
        self.held = held
        self._sources = sources

    @cached_property
    def executor(self) -> Executor:
        return self.enter_context(self.machine.executor(self.task_bytes, self._sources, held=self.held))

    def local_executor(self, also_held: int = 0) -> AbstractContextManager[Executor]:
        """For work in this process, while it holds so many more bytes. Starting threads is serial work."""
        machine, held = self.machine, self.held + also_held
        if not machine.scheduler and machine.admit(held, self.task_bytes) >= self.executor.tasks:
            return nullcontext(self.executor)
        return machine.local.executor(self.task_bytes, held=held)

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do `work`, which a GPU may have to repeat with less memory in use."""
        return work()

    def covariance(self, steps: Preprocess, count: int, random: np.random.Generator) -> Moments:
        """The full moments, as one component, of a uniform sample of up to `count` rows after `steps`."""
        matrix = 8 * self.input_dims**2
        needed = task_bytes(self.input_dims, 0) + TASK_MATRICES * matrix
        with self.machine.executor(needed, self._sources, held=SUM_MATRICES * matrix) as executor:
            blocks = self._sampled_blocks(count, random)
            return total_over_blocks(executor, partial(_covariance, steps), blocks, "PCA")

    def prepare_for(self, steps: Preprocess, adapted: Model | None = None) -> None:
        """From now on, rows go through `steps`. An `adapted` model also keeps its constant columns so."""
        backend = self.machine.backend
        prepare = adapted.prepare if adapted else partial(backend.prepare, steps)
        self.prepare: Callable[[Rows], Rows] = partial(prepare, double=backend.double)
        self._loader = Loader(self.prepare, self.executor.spare_memory)
        self.callback(self.executor.everywhere, self._loader.release)

    def survey(self, reserved: int = 0) -> Survey:
        """The first pass. It leaves `reserved` bytes of the cache's room free."""
        whole = self._extremes(reserved)
        probed = self.blocks[:: -(-len(self.blocks) // MAX_PROBED_BLOCKS)]
        task = partial(_probe, replace(self._loader, room=0))  # it reads only part of a block
        return whole.with_probes_of(total(self.executor.map(task, probed)))

    def _extremes(self, reserved: int) -> Survey:
        loader = replace(self._loader, room=max(self._loader.room - reserved, 0))
        return total_over_blocks(self.executor, partial(_extremes, loader), self.blocks, "read")

    def moments(self, mixture: Gaussians, title: str, rough: bool = False) -> Moments:
        """The E step. A `rough` one rounds more, to save time."""
        task = partial(_moments, self._loader, self.machine.backend.scorer(mixture))
        return total_over_blocks(self.executor, task, self.blocks, title)

    def has_rough_steps(self, mixture: Gaussians) -> bool:
        return False

    def final(self, mixture: Gaussians, moments: Moments) -> Moments:
        """The last step's `moments`, with a likelihood that is exact enough to report."""
        return moments

    def sample(self, count: int, random: np.random.Generator, out: np.ndarray) -> np.ndarray:
        """Fill `out` (count, D) with prepared rows, in a random choice and order. Return their weights."""
        blocks = self._sampled_blocks(count, random)
        # Each row goes straight to its random place, so the sample is never held twice.
        places = np.split(random.permutation(count), np.cumsum([block.rows for block in blocks])[:-1])
        weights = np.ones(count)

        def fill(number: int) -> None:
            free = places[number]
            for piece in map(self.prepare, blocks[number].pieces()):
                own, free = np.split(free, [len(piece.values)])
                with np.errstate(over="ignore"):  # in rows of weight 0, which the survey does not see
                    out[own] = piece.values
                weights[own] = weights_of(piece)

        with self.local_executor(out.nbytes) as executor:
            list(executor.map(fill, range(len(blocks))))
        return weights

    def map(self, task: Callable[[plan.Block], Result], title: str) -> Iterator[Result]:
        return over_blocks(self.executor, task, self.blocks, title)

    def _sampled_blocks(self, count: int, random: np.random.Generator) -> list[plan.Block]:
        return plan.pooled_blocks(plan.sample(self.spans, count, random), self.input_dims)


def _covariance(steps: Preprocess, block: plan.Block) -> Moments:
    return total(Moments.of_rows(steps.apply(rows, double=True), full=True) for rows in block.pieces())


def _extremes(loader: Loader, block: plan.Block) -> Survey:
    return total(Survey.of(rows, probe=False) for rows in loader.pieces(block))


def _probe(loader: Loader, block: plan.Block) -> Survey:
    return Survey.of(next(loader.pieces(block)))


def _moments(loader: Loader, scorer: Scorer, block: plan.Block) -> Moments:
    pieces = loader.pieces(block)
    groups = iter(lambda: list(islice(pieces, PIECES_AT_ONCE)), [])
    return total(scorer.parallel_moments(group, map) for group in groups)
