"""The `rankwatch` command with short timings, which most tests would only wait out.

As a script it takes the command's own arguments. `command` gives one with further changes:

    Run(tmp_path, job, watcher=hasty.command(restart_grace=2))
"""

import sys
from dataclasses import replace
from pathlib import Path

from rankwatch.cli.main import main
from rankwatch.watch.timings import WatchTimings

TIMINGS = WatchTimings(
    poll_period=0.1,
    longest_poll_period=0.3,
    kill_grace=0.5,
    provisional_grace=4.0,
    death_grace=3.0,
    heartbeat_period=0.2,
    alone_period=0.3,
    leave_wait=1.0,
)

WITHOUT_PY_SPY = "from rankwatch.watch.local import stacks; stacks._from_py_spy = lambda *_: ()"
"""For `before`: as on a host that denies ptrace."""


def command(*, before="", **changes):
    """The command line of a watcher with other `WatchTimings` fields. It first runs the Python code `before`."""
    load = f"import runpy; hasty = runpy.run_path({str(Path(__file__))!r})"
    return [sys.executable, "-c", f"{before}\n{load}; hasty['run'](**{changes!r})"]


def run(**changes):
    main(replace(TIMINGS, **changes))


if __name__ == "__main__":
    run()
