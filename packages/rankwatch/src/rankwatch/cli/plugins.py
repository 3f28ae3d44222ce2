"""`rankwatch plugins`"""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from rankwatch.cli import console
from rankwatch.hookspecs import API_VERSION, hookimpl
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record.compiled import CORE, build
from rankwatch.text import align_columns, printable

RANKWATCH_API = 1


@click.command("plugins")
@click.option("--json", "as_json", is_flag=True, help="Print them as JSON.")
@click.pass_obj
def list_plugins(tools: Plugins, as_json: bool) -> None:
    """List the installed plugins and why any is switched off, and say which recorder a job would get."""
    in_ranks = Plugins(IN_RANKS, console.warn).load()
    recorders = _recorders(in_ranks)
    found = [*in_ranks.found.values(), *tools.found.values()]
    if as_json:
        listed = {"format": 1, "api": API_VERSION, "plugins": list(map(asdict, found)), "recorders": recorders}
        click.echo(json.dumps(listed, indent=2))
        return
    rows = [("NAME", "FROM", "RUNS", "HOOKS")]
    for info in found:
        hooks = ", ".join(hook.removeprefix("rankwatch_") for hook in info.hooks)
        where = "in ranks" if info.group == IN_RANKS else "outside"
        rows.append(
            (info.name, f"{info.distribution} {info.version}", where, f"OFF: {info.error}" if info.error else hooks)
        )
    for line in align_columns(rows):
        click.echo(printable(line))
    click.echo()
    for one in recorders:
        click.echo(printable(f"Recorder for {one['for']}: {one['in_use']} ({one['why']})"))


def _recorders(plugins: Plugins) -> list[dict[str, str]]:
    """An adapter's module is of no use without the core's."""
    return [
        {
            "module": recipe.module,
            "for": recipe.against or "the journal",
            "in_use": "python" if obstacle else "compiled",
            "why": obstacle or f"built as {recipe.path}",
        }
        for recipe in build.recipes(plugins)
        for obstacle in [build.obstacle(recipe) or build.obstacle(CORE)]
    ]


@hookimpl
def rankwatch_command() -> click.Command:
    """Offer the command."""
    return list_plugins
