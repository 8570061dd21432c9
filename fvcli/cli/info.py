import json
import sys
from typing import Any

import click

from fvcli.cli.command import Given, Group, argument, command, flag
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE, machine_for
from fvcli.errors import listing


@command(
    argument("files", "[FILE...]"),
    Group("Output", [flag("--json as_json", "Print JSON, with every name.")]),
    LABELS,
    ROWS,
    MACHINE.without("precision", "scheduler"),
)
def info(files: tuple[str, ...], as_json: bool, reading: Given, running: Given) -> None:
    """Show what a file holds, and how fvcli would read it.

    On a terminal, a model's parameters follow as a table.
    With no file, show the version, the backend and the number of threads.

    Example:
      fvcli info descriptors.h5 descriptors.gmm.h5
    """
    from fvcli.info import about, about_machine, parameter_table
    from fvcli.io.read.files import Files

    opened = Files()
    reports = [about(opened, file, input_options(reading)) for file in files]
    reports = reports or [about_machine(machine_for(running))]
    if as_json:
        click.echo(json.dumps(reports if len(reports) > 1 else reports[0], indent=2))
        return
    paragraphs = []
    for i, report in enumerate(reports):
        paragraphs.append(_as_lines(report))
        if files and sys.stdout.isatty() and (table := parameter_table(opened, files[i], report)):
            paragraphs.append("\n".join(table))
    click.echo("\n\n".join(paragraphs))


def _as_lines(report: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            parts = (
                f"{shown(name)}: {shown(part)}" for name, part in value.items() if part not in (None, "")
            )
            return listing(parts, most=16)
        if isinstance(value, list):
            return listing(map(shown, value), most=4)
        return str(value) if str(value).isprintable() else repr(value)

    width = max(map(len, report))
    lines = []
    for name, value in report.items():
        if name == "pipeline" and value:
            lines += [name, *(f"  {stage:{width - 2}}  {shown(text)}" for stage, text in value.items())]
        elif value != {}:
            lines.append(f"{name.replace('_', ' '):{width}}  {shown(value)}")
    return "\n".join(lines)
