"""The `rankwatch` command, whose subcommands all come from plugins."""

from __future__ import annotations

import sys

import click

from rankwatch.cli import console
from rankwatch.plugins import TOOLS, Plugins


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rankwatch")
@click.pass_context
def _rankwatch(context: click.Context) -> None:
    """Name the rank, line and cause when a distributed training job hangs."""
    if context.invoked_subcommand is None:
        raise click.UsageError(f"Missing command. Choose from: {', '.join(sorted(_rankwatch.commands))}.")


def main() -> None:
    plugins = Plugins(TOOLS, console.warn).load()
    for command in plugins.call("rankwatch_command", expect=click.Command):
        _rankwatch.add_command(command)
    try:
        status = _rankwatch.main(prog_name="rankwatch", standalone_mode=False, obj=plugins)
    except click.ClickException as error:
        console.error(" ".join(error.format_message().split()))
        status = error.exit_code
    except click.Abort:
        status = 130
    sys.exit(status if isinstance(status, int) else 0)
