"""The recipes of evaluate: from the text of a --try to its options, and on to the commands that run it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import Command, Given, Group, require_unused
from fvcli.cli.extract import IMAGES
from fvcli.cli.fit_classifier import HEAD
from fvcli.cli.fit_gmm import FITTING
from fvcli.cli.fit_regressor import SURVIVAL
from fvcli.cli.options.input import LABELS, ROWS
from fvcli.cli.options.vector import VECTOR
from fvcli.encode.options import vector_options
from fvcli.errors import UsageError, located
from fvcli.fit.options import FitOptions
from fvcli.learn.options import HeadOptions

if TYPE_CHECKING:
    from fvcli.learn.compare import Candidate

# The mean needs a model only for the width of a row, so this is the cheapest one.
MEAN_POOLING = "-k 1 --no-root --pca 0 --sample 1000 --preset mean"
ENCODING = VECTOR.without("reference")  # another reference could have seen the test items
TRAINING = HEAD.without("seed")  # a --try has one seed, among the fit's options


@dataclass(frozen=True)
class Recipes:
    """What all of an evaluation's lines share."""

    inputs: tuple[str, ...]
    reading: Given
    describing: Given
    seed: int
    kind: str  # of the file that a line ends in: a classifier, a regressor, or for a search vectors

    def for_descriptors(self, tries: tuple[str, ...], mean: str = MEAN_POOLING) -> list[Candidate]:
        """The default, mean pooling, and each of the `tries`."""
        texts = {"default": "", "mean": mean}
        own = [self._candidate(text, text) for text in dict.fromkeys(tries) if text.strip()]
        return [*(self._candidate(name, text) for name, text in texts.items()), *own]

    def for_vectors(self, tries: tuple[str, ...]) -> list[Candidate]:
        """The default and each of the `tries`, which can change only the head."""
        own = [self._candidate(text, text, encoded=True) for text in dict.fromkeys(tries) if text.strip()]
        return [self._candidate("default", "", encoded=True), *own]

    def _candidate(self, name: str, text: str, encoded: bool = False) -> Candidate:
        from fvcli.learn.compare import Candidate

        with located(f"--try {text!r}"):
            given = _parse(text)
            if encoded:
                require_unused("needs descriptors, and these are vectors", given, "c", "balance", "seed")
            if given.get("balance") and self.kind != "classifier":
                raise UsageError("--balance is for classes")
            if given.get("c") and self.kind == "vectors":
                raise UsageError("-C is for a classifier or a regressor, and a search has none")
            if self.seed:
                given.setdefault("seed", self.seed)
            return Candidate(
                name,
                fit=FitOptions(**_own(FITTING, given)),
                vector=vector_options(**_own(ENCODING, given)),
                head=HeadOptions(**_own(HEAD, given)),
                commands=tuple(shlex.join(["fvcli", *words]) for words in self._commands(given, encoded)),
            )

    def _commands(self, given: Given, encoded: bool) -> list[list[str]]:
        """The steps that fit a line on all the items."""
        labelling = _words(LABELS, self.reading)
        survival = _words(SURVIVAL, self.reading)
        head = [*_words(HEAD, given), "-o", f"{self.kind}.h5"]
        if encoded:
            return [[f"fit-{self.kind}", *self.inputs, *labelling, *survival, *head]]
        items = [*self.inputs, *labelling, *_words(ROWS, self.reading)]
        vector = _words(ENCODING, given)
        if given.get("information") == "empirical":
            vector += [word for path in self.inputs for word in ("--reference", path)]
        commands = [
            ["fit-gmm", *items, *_words(IMAGES, self.describing), *_words(FITTING, given), "-o", "model.h5"],
            ["encode", *items, "-m", "model.h5", *vector, "-o", "vectors.h5"],
        ]
        if self.kind != "vectors":  # the vectors hold their labels, but not their events
            commands.append([f"fit-{self.kind}", "vectors.h5", *(survival and labelling), *survival, *head])
        return commands


def _parse(text: str) -> Given:
    """The options that `text` gives, and none of the defaults."""
    parser = Command(lambda: None, [], [FITTING, ENCODING, TRAINING])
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
        if value is None:
            continue
        if declared.is_flag:
            words += declared.opts[:1] if value else declared.secondary_opts[:1]
            continue
        for part in value if declared.multiple else [value]:
            words += [declared.opts[0], "x".join(map(str, part)) if isinstance(part, tuple) else str(part)]
    return words
