"""`rankwatch.attach`: starting a watcher from inside the job, one for all of this host's ranks."""

from __future__ import annotations

import fcntl
import json
import math
import numbers
import os
import subprocess
import sys
import tempfile
from typing import Literal

from rankwatch import frameworks, launch
from rankwatch.errors import InvalidArgument
from rankwatch.journal import spool
from rankwatch.record import attach as attaching
from rankwatch.record import exits
from rankwatch.record.process import digest

_WATCHER = "from rankwatch.cli.attached import main; main()"


class Attached:
    """What `attach` returns. An exception that leaves its `with` block is the rank's end, if not the process's."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and attaching.recorder:
            exits.note_failure(attaching.recorder, error)


def attach(
    dir: str | os.PathLike[str] | None = None,
    *,
    stall_after: float = 60.0,
    on_fault: Literal["report", "kill"] = "report",
    kill_after: float | None = None,
) -> Attached:
    """Watch this job without `rankwatch run`, whose flags these are. Under `rankwatch run` it does nothing.

    Call it at the same point on every rank, best before the first collective. The first rank's arguments count.
    Where a framework catches what a rank raises, as Ray does, put the rank's work inside `with rankwatch.attach():`.
    """
    for name, value in (("stall_after", stall_after), ("kill_after", kill_after or 1)):
        if not isinstance(value, numbers.Real) or math.isnan(value) or value <= 0:
            raise InvalidArgument(f"{name}={value!r} is not a positive number of seconds")
    if on_fault not in ("report", "kill"):
        raise InvalidArgument(f"on_fault={on_fault!r} is neither 'report' nor 'kill'")
    folder = os.path.abspath(dir) if dir else None
    options: list[object] = [
        folder,
        min(float(stall_after), 1e12),
        on_fault == "kill",
        kill_after and float(kill_after),
    ]
    attaching.attach_from_environment()
    if not attaching.recorder:
        _join_watcher(options)
    return Attached()


def _join_watcher(options: list[object]) -> None:
    try:
        with spool.locked_pointer(_pointer()) as pointer:
            path = pointer.read()
            if not (path and spool.is_watched(path)):
                path = _start_watcher(pointer.name, options)
                pointer.seek(0)
                pointer.truncate()
                pointer.write(path)
            # Under the lock, which a watcher takes before it decides that the job is over.
            os.environ[spool.VARIABLE] = path
            attaching.attach_from_environment(announce=True)
    except (OSError, subprocess.SubprocessError) as error:
        spool.warn(f"cannot start a watcher ({error}); the job runs unwatched")


def _pointer() -> str:
    """The file by which the ranks of one job find their host's spool."""
    job = [os.environ.get(name) for name in frameworks.LAUNCH_VARIABLES]
    spawned = "--multiprocessing-fork" in sys.orig_argv or _is_forked()
    key = job if any(job) else launch.launcher() if launch.launched_as() or spawned else os.getcwd()
    return os.path.join(tempfile.gettempdir(), f"rankwatch-{os.getuid()}-{digest(key, spool.place())}")


def _is_forked() -> bool:
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and processes.parent_process() is not None


def _start_watcher(pointer: str, options: list[object]) -> str:
    folder = tempfile.mkdtemp(prefix="rankwatch-")
    with open(os.path.join(folder, spool.LOCK), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the watcher inherits it, so it counts as running from now on
        open(os.path.join(folder, spool.FROM_INSIDE), "wb").close()
        attaching.write_triggers(folder, attaching.plugins())
        # In a session of its own and nobody's child: a launcher that ends the rank must not end it too.
        command = ["sh", "-c", '"$@" &', "sh", sys.executable, "-c", _WATCHER, json.dumps([folder, pointer, *options])]
        env = {name: value for name, value in os.environ.items() if name != spool.VARIABLE}
        env["PYTHONSAFEPATH"] = "1"
        quiet = subprocess.DEVNULL
        subprocess.run(
            command, stdin=quiet, stdout=quiet, env=env, pass_fds=[lock.fileno()], start_new_session=True, check=True
        )
    return folder
