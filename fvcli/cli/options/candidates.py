"""The recipes of evaluate: from the text of a --try to its options, and on to the commands that run it."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import COUNT, Command, Given, Group, option
from fvcli.cli.fit_classifier import CLASSIFIER
from fvcli.cli.fit_gmm import MODEL
from fvcli.cli.options.input import INPUT, LABELLING
from fvcli.cli.options.vector import VECTOR
from fvcli.encode.options import vector_options
from fvcli.errors import UsageError, located
from fvcli.fit.options import FitOptions
from fvcli.learn.options import ClassifierOptions

if TYPE_CHECKING:
    from fvcli.learn.compare import Candidate

# VLAD with one centre sums each row's offset from it, so this is the plain mean of an item's rows.
MEAN_POOLING = "-k 1 --preset vlad --pool mean --norm none"

# Another model or reference could have seen the test items, and a range of K is several recipes.
ONE_MODEL = Group("Model", MODEL).without("components", "init", "adapt", "means_only")
FITTING = Group("Model", [option("-k --components", "", type=COUNT), *ONE_MODEL.options])
ENCODING = VECTOR.without("reference")
CLASSIFYING = CLASSIFIER.without("seed")


def candidates(tries: tuple[str, ...], inputs: tuple[str, ...], reading: Given, seed: int) -> list[Candidate]:
    """The default, mean pooling, and each of the `tries`."""
    texts = [("default", ""), ("mean", MEAN_POOLING), *((text, text) for text in dict.fromkeys(tries))]
    return [_candidate(name, text, inputs, reading, seed) for name, text in texts]


def _candidate(name: str, text: str, inputs: tuple[str, ...], reading: Given, seed: int) -> Candidate:
    from fvcli.learn.compare import Candidate

    with located(f"--try {text!r}"):
        given = _parse(text)
        if seed:
            given.setdefault("seed", seed)
        return Candidate(
            name,
            fit=FitOptions(**_own(FITTING, given)),
            vector=vector_options(**_own(ENCODING, given)),
            classifier=ClassifierOptions(**_own(CLASSIFYING, given), seed=given.get("seed", 0)),
            commands=_commands(given, inputs, reading),
            fitted_once=text == MEAN_POOLING,
        )


def _parse(text: str) -> Given:
    """The options that `text` gives, and none of the defaults."""
    parser = Command(lambda: None, [], [FITTING, ENCODING, CLASSIFYING])
    try:
        context = parser.make_context("--try", shlex.split(text), help_option_names=[])
    except click.UsageError as error:
        remedy = "It takes the Model options of fit-gmm, the Vector options of encode, -C and --balance."
        raise UsageError(error.format_message(), remedy) from error
    except UsageError:
        raise
    except ValueError as error:  # an open quotation mark
        raise UsageError(str(error)) from error
    typed = click.core.ParameterSource.COMMANDLINE
    return {
        name: value for name, value in context.params.items() if context.get_parameter_source(name) == typed
    }


def _own(group: Group, given: Given) -> Given:
    return {option.name: given[option.name] for option in group.options if option.name in given}


def _words(group: Group, given: Given) -> list[str]:
    """What a user types for the options of `group` that are `given`."""
    words = []
    for declared in group.options:
        value = given.get(str(declared.name))
        if declared.is_flag:
            words += declared.opts[:1] if value else []
        elif value is not None:
            for part in value if declared.multiple else [value]:
                words += [declared.opts[0], str(part)]
    return words


def _commands(given: Given, inputs: tuple[str, ...], reading: Given) -> tuple[str, ...]:
    # With --labels, --label-column is about that file, which fit-gmm does not read.
    unlabelled = INPUT.without(*LABELLING, *(["label_column"] if "labels" in reading else []))
    references = [word for path in inputs for word in ("--reference", path)]
    vector = _words(ENCODING, given) + (references if given.get("information") == "empirical" else [])
    commands = [
        ["fit-gmm", *inputs, *_words(unlabelled, reading), *_words(FITTING, given), "-o", "model.h5"],
        ["encode", *inputs, *_words(INPUT, reading), "-m", "model.h5", *vector, "-o", "vectors.h5"],
        ["fit-classifier", "vectors.h5", *_words(CLASSIFIER, given), "-o", "classifier.h5"],
    ]
    return tuple(shlex.join(["fvcli", *words]) for words in commands)
