"""`rankwatch backends`"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

import click

from rankwatch.backend import COMPLEX, DTYPES, FLOATS, INTEGERS, OPS, REDUCE_OPS, Support
from rankwatch.cli import console
from rankwatch.comm import registry
from rankwatch.hookspecs import hookimpl
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.text import printable

RANKWATCH_API = 1

_FAMILIES = {"integers": INTEGERS, "floats": FLOATS, "complex": COMPLEX}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.option("--markdown", is_flag=True, help="Print it as a Markdown table.")
def backends(names: tuple[str, ...], as_json: bool, markdown: bool) -> None:
    """Show what the installed backends, or the named ones, support."""
    offers = registry.offers(Plugins(IN_RANKS, console.warn).load())
    if unknown := set(names) - {offer.name for offer in offers}:
        installed = ", ".join(offer.name for offer in offers) or "none"
        raise click.UsageError(f"No backend is called {', '.join(sorted(unknown))}. Installed backends: {installed}.")
    found = [(offer, support) for offer in offers if offer.name in names or not names for support in offer.support]
    rows = [(registry.title(offer, support), _cells(support)) for offer, support in found]
    if as_json:
        entries = [{"backend": offer.name, **vars(support)} for offer, support in found]
        lines = json.dumps({"format": 1, "backends": entries}, indent=2, default=sorted).splitlines()
    elif not rows:
        lines = ["No backend is installed."]
    elif markdown:
        table = [["Backend", *rows[0][1]], ["---"] * (1 + len(rows[0][1]))]
        table += ([title, *map("<br>".join, cells.values())] for title, cells in rows)
        lines = [f"| {' | '.join(row)} |" for row in table]
    else:
        lines = [line for title, cells in rows for line in (title, *_listed(cells))]
    click.echo("\n".join(map(printable, lines)))


def _listed(cells: dict[str, list[str]]) -> list[str]:
    return [f"  {'' if place else name:12}{item}" for name, cell in cells.items() for place, item in enumerate(cell)]


def _cells(support: Support) -> dict[str, list[str]]:
    ops = [op for op in OPS if op in support.ops]
    composed = [f"composed: {', '.join(support.composed)}"] if support.composed else []
    alike: dict[str, list[str]] = {}
    for name in REDUCE_OPS:
        alike.setdefault(_dtypes(support.reductions.get(name, ())), []).append(name)
    return {
        "Device": [support.device],
        "Ops": ["all" if len(ops) == len(OPS) else ", ".join(ops), *composed, *["no abort"] * (not support.aborts)],
        "Dtypes": [_dtypes(support.dtypes)],
        "Reduce ops": [f"{', '.join(names)}: {dtypes}" for dtypes, names in alike.items() if dtypes],
        "Tags": ["yes" if support.tags else "no"],
    }


def _dtypes(dtypes: Collection[str]) -> str:
    """`bool, integers but int16, floats`"""
    parts = ["bool"] if "bool" in dtypes else []
    for family, members in _FAMILIES.items():
        parts += _family(family, members, dtypes)
    return ", ".join([*parts, *sorted(set(dtypes) - set(DTYPES))])


def _family(family: str, members: Sequence[str], dtypes: Collection[str]) -> list[str]:
    lacking = [dtype for dtype in members if dtype not in dtypes]
    if not lacking or (len(lacking) == 1 and len(members) > 2):
        return [" but ".join([family, *lacking])]
    return [dtype for dtype in members if dtype in dtypes]


@hookimpl
def rankwatch_command() -> click.Command:
    """Offer the command."""
    return backends
