"""Print the command reference, from each command's --help: make docs"""

import click

from fvcli.cli.command import full_help
from fvcli.cli.main import COMMANDS, fvcli

print("# Commands\n\nThis page is each command's `--help-all`. `make docs` writes it.")
root = click.Context(fvcli, info_name="fvcli", terminal_width=100)
for name in COMMANDS:
    command = fvcli.get_command(root, name)
    print(f"\n## {name}\n\n```text\n{full_help(click.Context(command, root, name))}\n```")
