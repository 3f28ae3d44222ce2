"""The `rankwatch` command, whose subcommands all come from plugins."""

from __future__ import annotations

import sys

import click

from rankwatch.cli import console
from rankwatch.plugins import TOOLS, Plugins
from rankwatch.watch.timings import WatchTimings

TIMINGS = "rankwatch.timings"
"""The key of the watcher's timings in click's `Context.meta`."""


def _group(timings: WatchTimings) -> click.Group:
    @click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
    @click.version_option(package_name="rankwatch")
    @click.pass_context
    def rankwatch(context: click.Context) -> None:
        """Name the rank, line and cause when a distributed training job hangs."""
        context.meta[TIMINGS] = timings
        if context.invoked_subcommand is None:
            raise click.UsageError(f"Missing command. Choose from: {', '.join(sorted(rankwatch.commands))}.")

    return rankwatch


def main(timings: WatchTimings | None = None) -> None:
    """Run the command line, and exit with its status. `timings` replaces the watcher's usual periods and graces."""
    group, plugins = _group(timings or WatchTimings()), Plugins(TOOLS, console.warn).load()
    for command in plugins.call("rankwatch_command", expect=click.Command):
        group.add_command(command)
    try:
        status = group.main(prog_name="rankwatch", standalone_mode=False, obj=plugins)
    except click.ClickException as error:
        console.error(" ".join(error.format_message().split()))
        status = error.exit_code
    except click.Abort:
        status = 130
    sys.exit(status if isinstance(status, int) else 0)
