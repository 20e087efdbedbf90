"""``trio-ambient cron``."""

import itertools
from datetime import UTC, datetime

import click

from ..errors import AmbientError
from ..sources.cron import CronTrigger
from .terminal import failure, json_line, json_option


@click.command()
@click.argument("expression")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Madrid.")
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=5, show_default=True)
@json_option
def cron(expression: str, timezone: str, count: int, as_json: bool) -> None:
    """Print the next ticks of a cron EXPRESSION."""
    try:
        trigger = CronTrigger(expression, timezone=timezone)
    except (AmbientError, ValueError) as error:
        raise failure(error) from error
    for tick in itertools.islice(trigger.ticks_after(datetime.now(UTC)), count):
        click.echo(json_line({"tick": tick}) if as_json else f"{tick.isoformat()} {tick:%A}")
