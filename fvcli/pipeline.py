"""A file's stages in order: loading them, and running them on whatever lies upstream.

images -> extractor -> reading -> mixture -> recipe -> reduction -> head
          descriptors             model      vectors   codes        classifier, regressor
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fvcli.encode.codes import Reduction, recipe_of
from fvcli.encode.encoder import Encoder
from fvcli.encode.information import with_information
from fvcli.encode.options import PRESETS, VectorOptions, vector_options, with_defaults
from fvcli.encode.recipe import Recipe
from fvcli.encode.run import check, encoded, stages_of
from fvcli.encode.vectors import Vectors, open_vectors, read_vectors
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.io.arrays import Container
from fvcli.io.containers import kind_of, numbers, recorded
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.options import split_path
from fvcli.io.source import reading
from fvcli.io.stages import StageFile, Stages
from fvcli.learn.head import HEAD_KINDS, Head, read_head
from fvcli.mixture.file import load_model, load_recipe, read_model
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model
from fvcli.search.pca_file import load_pca
from fvcli.search.reduce import STAGE, Reduce
from fvcli.upstream import Inputs

if TYPE_CHECKING:
    from fvcli.extract.extraction import Extraction


class Product(NamedTuple):
    """The vectors that a file holds, or was fitted on. The fields are those of `Vectors.require_like`."""

    file: str
    length: int
    model: str  # its fingerprint, or empty if unknown
    options: dict[str, Any] | None
    stages: Stages


@dataclass(frozen=True)
class Pipeline:
    """All that one file holds. Those of 0.2 and earlier hold only their own stage, and name the others."""

    file: str
    rows: Stages = field(default_factory=Stages)  # the extractor and the reading
    model: Model | None = None
    options: VectorOptions = PRESETS["auto"]
    whitener: np.ndarray | None = None  # of the exact or the empirical information
    reference: str = ""  # the fingerprint of the rows behind the empirical one
    reductions: tuple[Reduce, ...] = ()
    head: Head | None = None
    product: Product | None = None  # a model's file has none

    @classmethod
    def load(cls, files: Files, argument: str, centres: bool = False) -> Pipeline:
        """From a model, vectors, codes, a PCA or a head. With `centres`, a bare matrix is a model."""
        container = files.open_whole(split_path(argument)[0])
        file = container.source.name
        kind = kind_of(container)
        if kind == "vectors":
            return cls._behind(_product_of_vectors(files, container), container)
        if kind == "pca":
            pca = load_pca(files, argument)
            return cls._behind(
                Product(file, len(pca.mean), pca.model, pca.vector_options, pca.stages), container
            )
        if kind in HEAD_KINDS:
            head = read_head(container)
            product = Product(file, head.coefficients.shape[1], head.model, head.vector_options, head.stages)
            return replace(cls._behind(product, container), head=head)
        model = load_model(files, argument, centres=centres)
        saved = load_recipe(files, argument)
        return cls(
            file, model.stages, model, vector_options(**saved.options), saved.whitener, saved.reference
        )

    @classmethod
    def of_mean(cls, items: Catalog | Extraction) -> Pipeline:
        """For the preset mean with no model. The one that stands in holds only what the rows are like."""
        shape = (1, items.require(None) if isinstance(items, Catalog) else items.dims)
        mixture = Diagonal(np.ones(1), np.zeros(shape), np.ones(shape))
        columns = items.columns if isinstance(items, Catalog) else ()
        return cls("the mean", items.stages, Model(mixture, stages=items.stages, columns=columns))

    @classmethod
    def _behind(cls, product: Product, container: Container) -> Pipeline:
        """The stages that made the `product`, as far as its file holds them."""
        pipeline = cls(product.file, product=product)
        with reading(product.file):
            if recipe := recipe_of(product.options):
                options = VectorOptions.from_recorded(recipe)
                pipeline = replace(pipeline, options=options, reference=recipe.get("reference", ""))
            whole = {name: stage for name, stage in product.stages.items() if stage.is_whole}
            if "model" in whole:
                pipeline = pipeline._with(read_model(StageFile(whole["model"], container.source)))
            if "recipe" in whole and "whitener" in whole["recipe"].datasets:
                whitener = numbers(StageFile(whole["recipe"], container.source), "whitener")
                pipeline = replace(pipeline, whitener=whitener)
            names = [name for name in product.stages if name.startswith(STAGE)]
            reduction = Reduction.of(product.options)
            if names and whole.keys() >= set(names):
                return replace(pipeline, reductions=tuple(Reduce.from_stage(whole[name]) for name in names))
            if reduction and reduction.pca == "":  # a change of type needs no arrays
                return replace(pipeline, reductions=(Reduce.of(reduction),))
        return pipeline

    def with_model(self, other: Pipeline) -> Pipeline:
        """With the model of another file, for one that only names it."""
        model = other.required_model()
        if self.product and self.product.model not in ("", model.fingerprint):
            theirs = f"{self.file} comes from model {self.product.model}"
            remedy = "Give the model that encoded its vectors."
            raise FvError(f"{theirs}, and {other.file} is another, {model.fingerprint}", remedy)
        return self._with(model)

    def _with(self, model: Model) -> Pipeline:
        """The vectors' own extractor and reading count, where they differ from those of the model's fit."""
        assert self.product
        own = {
            name: self.product.stages[name]
            for name in ("extractor", "reading")
            if name in self.product.stages
        }
        options = replace(self.options, temperature=None)
        if Recipe(model, options).temperature != self.options.temperature:  # then somebody chose it
            options = self.options
        return replace(self, model=model, options=options, rows=Stages(model.stages | own))

    def with_pca(self, files: Files, path: str) -> Pipeline:
        """With a PCA that the file only names."""
        reduction = self._reduction
        whose = f"the vectors of {self.file}"
        if not (reduction and reduction.pca):
            raise UsageError(f"{whose} were not reduced by a PCA", "Leave --pca out.")
        pca = load_pca(files, path)
        if pca.fingerprint != reduction.pca_fingerprint:
            cause = (
                f"{whose} were reduced by PCA {reduction.pca}, and {pca.file} is another, {pca.fingerprint}"
            )
            raise FvError(cause, "Give the one that reduce was given.")
        return self if self.reductions else replace(self, reductions=(Reduce.of(reduction, pca),))

    def overridden(self, preset: str | None = None, **given: Any) -> Pipeline:
        """With vector options as they are typed. A preset replaces the stored ones; others go on top."""
        if not (preset or given):
            return self
        stored = self.options
        options = vector_options(preset, **given) if preset else stored.overridden(**given)
        same = all(
            getattr(options, name) == getattr(stored, name) for name in ("parts", "information", "diagonal")
        )
        changed = replace(self, options=options, whitener=self.whitener if same else None)
        # Another recipe gives other vectors, which the later stages were not fitted on.
        return changed if options == stored else replace(changed, reductions=(), head=None, product=None)

    def required_model(self) -> Model:
        if not self.file:
            raise UsageError("descriptors and images need a model to become vectors", "Give one with -m.")
        if not self.model:
            remedy = (
                "Encode the input with the model's own file first. HDF5 files made since 0.3 hold theirs."
            )
            raise FvError(f"{self.file} does not hold its model, so it takes only vectors", remedy)
        return self.model

    def require_head(self) -> Pipeline:
        """One with a head whose vectors can be traced back to rows."""
        if not self.head:
            raise FvError(
                f"{self.file}: it is not a classifier or a regressor", "Make one with fit-classifier."
            )
        if not (self.head.model and recipe_of(self.head.vector_options)):
            cause = f"{self.file}: its vectors did not record their model and options"
            raise FvError(cause, "Fit it on vectors that encode wrote as HDF5.")
        return self

    def require_reductions(self, remedy: str = "Give the codes that reduce makes with that PCA.") -> None:
        if self._reduction and not self.reductions:
            raise UsageError(f"{self.file} does not hold the PCA that reduced its vectors", remedy)

    @property
    def _reduction(self) -> Reduction | None:
        return Reduction.of(self.product.options) if self.product else None

    def encoder(self, job: Job, reference: Inputs | None = None) -> Encoder:
        """`reference` is the descriptors for an empirical information that the file does not hold."""
        model = self.required_model()
        if self.whitener is not None and not reference:
            return Encoder.for_recipe(Recipe(model, self.options, self.whitener, self.reference), job.machine)
        if self.product and self.options.information == "empirical" and not reference:
            cause = f"the vectors of {self.file} were made with --information empirical"
            raise UsageError(cause, "Give the same --reference here.")
        catalog = reference.descriptors(job, self.rows, row_labels=True) if reference else None
        return Encoder.for_recipe(
            with_information(Recipe(model, self.options), catalog, job.machine), job.machine
        )

    def vectors(self, job: Job, inputs: Inputs, reference: Inputs | None = None) -> list[Vectors]:
        """The `inputs` after the stages that they lack: one entry, or one for each file of vectors."""
        if not self.takes_as_vectors(job.files, inputs):
            self.require_reductions()
            encoder = self.encoder(job, reference)
            items = inputs.items(job, self.rows)
            check(items, encoder)
            return [self.finished(job, job.enter(encoded(items, encoder, job.machine, job.scratch)), inputs)]
        inputs.require_only_labels()
        files = [open_vectors(job.files, path).choose(job.files, inputs.reading) for path in inputs.arguments]
        if self.model and not self.product:
            files = [
                self._with_stages(job, vectors, path)
                for vectors, path in zip(files, inputs.arguments, strict=True)
            ]
        return [self.finished(job, vectors, inputs) for vectors in files]

    def _with_stages(self, job: Job, vectors: Vectors, path: str) -> Vectors:
        """Vectors beside a model's file must be its own. If they only name it, they now hold it."""
        if not vectors.model:
            return vectors
        own = Pipeline.load(job.files, path).with_model(self)
        model = vectors.stages.get("model")
        if (model and model.is_whole) or vectors.reduction or own.options.estimated:
            return vectors
        return replace(vectors, stages=stages_of(own.rows, Recipe(own.required_model(), own.options)))

    def takes_as_vectors(self, files: Files, inputs: Inputs) -> bool:
        """A matrix from elsewhere is vectors if it is as wide as some stage's, or with no model."""
        if not self.model:
            return inputs.are_vectors(files)
        widths = [
            Recipe(self.model, self.options).length,
            *(step.reduction.width for step in self.reductions),
        ]
        # A mean is as wide as its descriptors, and those are what every other recipe takes such a matrix for.
        return inputs.are_vectors(files, [width for width in widths if width != self.model.input_dims])

    def finished(self, job: Job, vectors: Vectors, inputs: Inputs) -> Vectors:
        """The `vectors` after the reductions that they still lack, if they are then like the file's own."""
        for step in self._reductions_after(vectors):
            if step.mean is not None and len(step.mean) != vectors.length:
                break  # the check below says how they differ
            vectors = job.enter(step.applied(vectors, job.machine, job.scratch))
        if product := self.product:
            # What the user typed is meant. The vectors record it, and so do not mix with others.
            stages = product.stages.forgetting(inputs.typed)
            vectors.require_like(*product._replace(stages=stages))
        return vectors

    def _reductions_after(self, vectors: Vectors) -> tuple[Reduce, ...]:
        if not vectors.options:  # from elsewhere, so only their length tells how far they have come
            return () if self.product and vectors.length == self.product.length else self.reductions
        if not (done := vectors.reduction):
            return self.reductions
        for place, step in reversed(list(enumerate(self.reductions))):
            if step.reduction._replace(gain=1) == done._replace(gain=1):
                return self.reductions[place + 1 :]
        return ()


def _product_of_vectors(files: Files, container: Container) -> Product:
    """Without reading their names, which take a second for a million."""
    file = container.source.name
    with reading(file):
        options = with_defaults(recorded(container, "options"))
        reduction = Reduction.of(options)
        matrix = container.array("vectors")
        stages = Stages.of(container)
    if reduction:
        length = reduction.length
    elif matrix and len(matrix.shape) == 2:
        length = matrix.shape[1]
    else:  # hloc's layout has no matrix
        length = read_vectors(files, container).length
    return Product(file, length, container.attributes.get("model_fingerprint", ""), options, stages)


def open_operands(
    job: Job, sides: Sequence[Inputs], model: str | None, given: dict[str, Any], reference: Inputs | None
) -> list[Vectors]:
    """The one or two sides of a kernel, each taken as far as the one that has come furthest.

    `model` is the file that -m names, and `given` the vector options that were typed.
    """
    paths = [side.arguments[0] for side in sides if side.are_vectors(job.files, widths=[])]
    recording = [path for path in paths if kind_of(job.files.open_whole(split_path(path)[0]))]  # not an .npy
    stored = [Pipeline.load(job.files, path) for path in recording]
    pipeline = max(reversed(stored), key=lambda own: (len(own.reductions), bool(own.model)), default=None)
    if model:
        named = Pipeline.load(job.files, model, centres=given.get("preset") == "vlad")
        pipeline = pipeline.with_model(named) if pipeline and not named.product else named
    pipeline = (pipeline or Pipeline("")).overridden(**given)

    upstream = [not pipeline.takes_as_vectors(job.files, side) for side in sides]
    if (given or reference) and not any(upstream):
        raise UsageError(f"--{next(iter(given), 'reference')} needs descriptors and -m MODEL")
    operands = []
    for side, is_upstream in zip(sides, upstream, strict=True):
        # The options for rows and images are meant for the side that has them.
        own = side.only_labels() if any(upstream) and not is_upstream else side
        operands += pipeline.vectors(job, own, reference)
    return operands
