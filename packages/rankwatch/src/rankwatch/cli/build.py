"""`rankwatch build`"""

from __future__ import annotations

import click

from rankwatch.cli import console
from rankwatch.hookspecs import hookimpl
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record.compiled import build
from rankwatch.record.compiled.cache import Unavailable
from rankwatch.text import printable

RANKWATCH_API = 1


@click.command("build")
def build_recorder() -> int:
    """Build the compiled recorder for this Python and its frameworks, as for a container image."""
    for recipe in build.recipes(Plugins(IN_RANKS, console.warn).load()):
        name = f"{recipe.module} for {recipe.against}" if recipe.against else recipe.module
        try:
            is_new = build.build(recipe)
        except Unavailable as reason:
            console.error(f"cannot build {name}: {reason}. Jobs are still watched, by the Python recorder.")
            return 1
        click.echo(printable(f"{name} {'is now' if is_new else 'was already'} built: {recipe.path}"))
    return 0


@hookimpl
def rankwatch_command() -> click.Command:
    """Add `rankwatch build`."""
    return build_recorder
