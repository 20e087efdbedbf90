"""The ``trio-ambient`` command."""

import click

from . import cron, run, store


@click.group()
@click.version_option(package_name="trio-ambient")
def main() -> None:
    """Run ambient agents, and see what they did."""


for command in (run.run, cron.cron, *store.COMMANDS):
    main.add_command(command)
