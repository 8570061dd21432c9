"""Declaring a command: its options in titled groups, and the types that they share."""

from __future__ import annotations

import inspect
import logging
import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from fvcli.errors import UsageError

Given = dict[str, Any]  # the options of a group that were given


class Group(NamedTuple):
    """Options under one title. With an `argument`, the command gets their values as one dict of that name."""

    title: str
    options: list[click.Option]
    argument: str | None = None
    brief: bool = False  # few people need these, so --help only names them, and --help-all explains

    def without(self, *names: str) -> Group:
        return self._replace(options=[option for option in self.options if option.name not in names])

    def only(self, *names: str) -> Group:
        return self._replace(options=[option for option in self.options if option.name in names])


def option(names: str, help: str, **settings: Any) -> click.Option:
    return click.Option(
        names.split(), help=help, show_default=settings.get("default") is not None, **settings
    )


def flag(names: str, help: str) -> click.Option:
    return click.Option(names.split(), help=help, is_flag=True)


def choice(*words: str) -> click.Choice:
    return click.Choice(words, case_sensitive=False)


class Real(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite", param, ctx)


POSITIVE = Real(0, min_open=True)
COUNT = click.IntRange(1)
FILE = click.Path(allow_dash=True, readable=False)


def size(text: str) -> int:
    """In bytes. A bare number must be large, since 512 is more likely a forgotten unit."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([KMGT])(?:I?B)?|(\d{7,})", text.strip().upper())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 512M or 4G")
    number, unit, bare = match.groups()
    return max(int(bare) if bare else int(float(number) * 1024 ** ("KMGT".index(unit) + 1)), 1)


def shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d{1,7})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N - 1")
    return int(match[1]), int(match[2])


MESSAGES = [
    flag("-q --quiet", "Print only warnings and errors."),
    flag("-v --verbose", "Print details, and tracebacks."),
]


def _show_all(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        click.echo(full_help(ctx))
        ctx.exit()


def full_help(ctx: click.Context) -> str:
    ctx.meta[HELP_ALL.opts[0]] = True
    return ctx.get_help()


HELP_ALL = click.Option(["--help-all"], is_flag=True, is_eager=True, expose_value=False, callback=_show_all)


class Command(click.Command):
    def __init__(
        self, function: Callable[..., None], arguments: list[click.Argument], groups: list[Group]
    ) -> None:
        self.groups = [*groups, Group("Messages", MESSAGES, brief=True)]
        options = [option for group in self.groups for option in group.options]
        text, _, self._example = inspect.cleandoc(function.__doc__ or "").partition("\n\nExample:")
        name = function.__name__.replace("_", "-")
        super().__init__(name, callback=self._run, params=[*arguments, *options, HELP_ALL], help=text)
        self._function = function

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Left alone, click keeps the last of an option's values and drops the others in silence."""
        _, _, in_order = self.make_parser(ctx).parse_args(list(args))
        for parameter, times in Counter(in_order).items():
            single = isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag)
            if single and times > 1 and not ctx.resilient_parsing:
                cause = f"{'/'.join(parameter.opts)} takes one value, and was given {times} times"
                raise UsageError(cause, "Give it once.")
        return super().parse_args(ctx, args)

    def _run(self, quiet: bool, verbose: bool, **values: Any) -> None:
        level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
        logging.getLogger("fvcli").setLevel(level)
        _require_one_standard_input(values)
        for group in self.groups:
            if group.argument:
                given = {str(option.name): values.pop(str(option.name)) for option in group.options}
                given = {name: value for name, value in given.items() if value is not None}
                values.setdefault(group.argument, {}).update(given)  # several groups may share one
        self._function(**values)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\nExample:{self._example}\n")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        brief = [group for group in self.groups if group.brief and HELP_ALL.opts[0] not in ctx.meta]
        for group in self.groups:
            if group not in brief:
                records = filter(None, (option.get_help_record(ctx) for option in group.options))
                with formatter.section(group.title):
                    formatter.write_dl([(names, _without_range(text)) for names, text in records], col_max=26)
        if brief:
            with formatter.section("More, which --help-all explains"):
                for group in brief:
                    names = " ".join(option.opts[-1] for option in group.options)
                    lines = textwrap.wrap(
                        f"{group.title}: {names}", formatter.width - 4, break_on_hyphens=False
                    )
                    formatter.write("  " + "\n    ".join(lines) + "\n")


def _require_one_standard_input(values: dict[str, Any]) -> None:
    words: list[Any] = []
    for name, value in values.items():
        if name != "output":
            words += value if isinstance(value, tuple) else [value]
    if sum(str(word).partition("::")[0] in ("-", "@-") for word in words) > 1:
        raise UsageError("only one input can be standard input")


def _without_range(text: str) -> str:
    """click adds each number's range to its help, where it is noise."""
    number_range = r"(?:[\d.]+<=?)?x[<>]=?[\d.]+"
    # It stands alone in the brackets, or after a default, or before "required".
    return re.sub(rf"  \[{number_range}\]|; {number_range}|{number_range}; ", "", text)


def command(*arguments_and_groups: click.Argument | Group) -> Callable[[Callable[..., None]], Command]:
    """Make a function into a command. Its docstring is the help, and ends with an `Example:`."""
    arguments = [part for part in arguments_and_groups if isinstance(part, click.Argument)]
    groups = [part for part in arguments_and_groups if isinstance(part, Group)]
    return lambda function: Command(function, arguments, groups)


def argument(name: str, metavar: str) -> click.Argument:
    """The metavar says it all: brackets make it optional, and dots let it repeat."""
    many = metavar.rstrip("]").endswith("...")
    return click.Argument(
        [name], type=FILE, metavar=metavar, nargs=-1 if many else 1, required=metavar[0] != "["
    )


def require_unused(reason: str, given: Given, *allowed: str) -> None:
    """An option that would be ignored is an error."""
    for name, value in given.items():
        if value and name not in allowed:
            raise UsageError(f"--{name.replace('_', '-')} {reason}")
