"""The watcher's periods and graces."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """Every period and grace of a watcher, in seconds. Tests pass shorter ones.

    main(Timings(kill_grace=0.5))
    """

    # Reading the journals
    poll_period: float = 0.25
    """Between two readings of the journals."""
    longest_poll_period: float = 0.75
    """What `poll_period` may grow to where a reading is costly."""
    missing_adapter_after: float = 20.0
    """Before a missing adapter is warned of. A launcher may import the framework in a Python of its own."""
    build_period: float = 2.0
    """Between two checks for ranks that lack the compiled recorder."""

    # Reaching a verdict
    confirm: float = 0.2
    """How long a new verdict must stand before it is announced."""
    confirm_provisional: float = 1.0
    """The same, where ranks that have yet to arrive may change the culprits."""
    confirm_unknown: float = 3.0
    """The same, where a failing job's verdict names no one. Victims often end before their culprit has."""

    # Ending a job
    kill_grace: float = 3.0
    """How long a proven fault stands before `--on-fault kill` acts."""
    provisional_grace: float = 10.0
    """The same, where the culprits may yet change or the job is failing already."""
    death_grace: float = 10.0
    """The same, after a rank has died. The survivors may be saving a checkpoint, or about to form a new world."""
    restart_grace: float = 60.0
    """The same, where the launcher may start the ranks again."""
    interrupt_grace: float = 5.0
    """From a user's signal to the end of a hung job. Ranks that are blocked in native code never see Ctrl-C."""
