"""One rank of the kit's job: python -m rankwatch.testing.job BACKEND DEVICE RANKS FOLDER"""

from __future__ import annotations

import functools
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import rankwatch
from rankwatch.backend import OPS
from rankwatch.testing.behaviours import BEHAVIOURS
from rankwatch.testing.context import TIMEOUT, CheckContext
from rankwatch.testing.values import check_op


def main(backend: str, device: str, ranks: str, folder: str) -> None:
    """Run every check, and write this rank's failures to the folder."""
    world = rankwatch.init(backend, timeout=TIMEOUT)
    if world.size != int(ranks):
        sys.exit(f"the backend sees a world of {world.size}, and {ranks} ranks were started. Set the class's launcher.")
    if device not in world.support:
        sys.exit(f"{backend} claims no device {device!r}, only {', '.join(world.support)}")
    results: dict[str, list[str]] = {}
    ops: dict[str, Callable[[CheckContext], None]] = {op: functools.partial(check_op, op) for op in OPS}
    for name, check in {**BEHAVIOURS, **ops}.items():
        context = CheckContext(world, device, Path(folder), name)
        try:
            check(context)
        except Exception:
            context.failures.append(traceback.format_exc())
        context.end()
        results[name] = context.failures
        Path(folder, f"{world.rank}.json").write_text(json.dumps(results))
    world.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
