"""The ``trio-ambient`` command."""

import click

from . import approvals, erase, runs, schedules, serve


@click.group()
@click.version_option(package_name="trio-ambient")
def main() -> None:
    """Run ambient agents, and see what they did."""


for module in (serve, runs, approvals, schedules, erase):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
