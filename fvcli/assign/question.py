"""Opening the classifier that assign explains, and finding again how its vectors were made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fvcli.assign.contributions import Judge, Projection
from fvcli.assign.explain import Explainer
from fvcli.encode.codes import Reduction, recipe_of
from fvcli.encode.encoder import open_encoder
from fvcli.encode.options import VectorOptions
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, listing
from fvcli.io.containers import kind_of, read
from fvcli.io.read.opening import InputOptions
from fvcli.io.source import reading
from fvcli.learn.classifier import Classifier, read_classifier
from fvcli.mixture.model import Model
from fvcli.search.pca_file import load_pca


@dataclass(frozen=True)
class Question:
    """Which classifier to explain, and the other files that went into its vectors."""

    classifier: str
    label: str | None = None  # of the class; None takes each item's predicted one
    pca: str | None = None
    reference: Sequence[str] = ()


def open_explainer(job: Job, question: Question, model: str, fitted: Model, axes: InputOptions) -> Explainer:
    """`fitted` is what the file `model` holds."""
    classifier = _open_classifier(job, question.classifier)
    if classifier.model != fitted.fingerprint:
        theirs = f"{question.classifier} comes from model {classifier.model}"
        remedy = "Give the model that encoded its training vectors."
        raise FvError(f"{theirs}, and {model} is another, {fitted.fingerprint}", remedy)
    judge = Judge(classifier, _class_number(question, classifier), _projection(job, question, classifier))

    recorded = recipe_of(classifier.vector_options)
    options = VectorOptions.from_recorded(recorded)
    whose = f"the vectors of {question.classifier}"
    if options.information == "empirical" and not question.reference:
        raise UsageError(f"{whose} were made with --information empirical", "Give the same --reference here.")
    encoder = open_encoder(job, model, options, question.reference, axes)
    made = encoder.options
    different = [name for name in recorded | made if recorded.get(name) != made.get(name)]
    length = len(judge.projection.mean) if judge.projection else classifier.coefficients.shape[1]
    if different or length != encoder.recipe.length:
        remedy = "Give the model, and any --reference, that encoded them."
        raise FvError(f"{whose} were made with another {listing(different or ['length'])}", remedy)
    return Explainer(encoder.recipe, encoder.method.in_float64.scorer, judge)


def _open_classifier(job: Job, file: str) -> Classifier:
    container = job.files.open_whole(file)
    if kind_of(container) != "classifier":
        raise FvError(f"{file}: it is not a classifier", "Make one with fit-classifier.")
    classifier = read_classifier(container)
    if not (classifier.model and recipe_of(classifier.vector_options)):
        cause = f"{file}: its vectors did not record their model and options, so no row can be traced to them"
        raise FvError(cause, "Fit it on vectors that encode wrote as HDF5.")
    return classifier


def _class_number(question: Question, classifier: Classifier) -> int | None:
    if question.label is None:
        return None
    if question.label not in classifier.classes:
        cause = f"{question.classifier} has no class {question.label!r}"
        raise FvError(cause, f"Its classes are {listing(map(repr, classifier.classes), most=20)}.")
    return classifier.classes.index(question.label)


def _projection(job: Job, question: Question, classifier: Classifier) -> Projection | None:
    reduction = Reduction.of(classifier.vector_options)
    whose = f"the vectors of {question.classifier}"
    if not (reduction and reduction.pca):
        if question.pca:
            raise UsageError(f"{whose} were not reduced by a PCA", "Leave --pca out.")
        return None
    if not question.pca:
        raise UsageError(f"{whose} were reduced by a PCA", "Give its file with --pca.")
    pca = load_pca(job.files, question.pca)
    if pca.fingerprint != reduction.pca:
        cause = f"{whose} were reduced by PCA {reduction.pca}, and {pca.file} is another, {pca.fingerprint}"
        raise FvError(cause, "Give the one that reduce was given.")
    job.machine.admit(held=4 * pca.projection.size)
    with reading(pca.file):
        return Projection(pca.mean, read(pca.projection))
