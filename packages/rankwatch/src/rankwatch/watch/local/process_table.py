"""The processes that have left a journal in the spool."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Collection
from pathlib import Path

from rankwatch.journal import spool
from rankwatch.journal.questions import Question
from rankwatch.journal.reader import JournalReader
from rankwatch.watch.local.process import WatchedProcess
from rankwatch.watch.timings import WatchTimings

_log = logging.getLogger(__name__)


class ProcessTable:
    """The processes that have a journal in one spool. `is_owned`: the spool is this watcher's, and may be tidied."""

    def __init__(self, folder: Path | None, timings: WatchTimings, *, is_owned: bool) -> None:
        self._exists = folder is not None
        self.folder = folder or Path()
        self.processes: dict[str, WatchedProcess] = {}
        self.is_owned = is_owned
        self._timings = timings
        self._names: set[str] = set()
        self._unreadable: dict[str, float] = {}
        self._boot = spool.place()[0]

    @property
    def has_unrecorded(self) -> bool:
        """Whether some process could not record, so that one without a journal may be a rank at work."""
        return any(name.endswith((spool.WARNING, spool.LACKS)) for name in self._names)

    def missing_adapters(self) -> list[tuple[str, str]]:
        """Return each framework that was imported without its adapter, and the Python that did so."""
        entries = (text.partition("\n") for text in self._texts(spool.LACKS))
        return [(framework, python) for framework, _, python in entries if python]

    def questions(self) -> list[Question]:
        """Return the open questions of ranks whose waits have timed out."""
        return [Question(self.folder / name) for name in self._names if self.is_owned and name.endswith(spool.QUESTION)]

    def warnings(self) -> list[str]:
        """Return the ranks' warnings, and one for each journal that cannot be read."""
        found = self._texts(spool.WARNING)
        now = time.monotonic()
        before = now - self._timings.unreadable_after if self.is_owned else math.inf
        old = (name for name, since in self._unreadable.items() if since < before)
        return [*filter(None, found), *(f"journal {name}{spool.NOTES} has no readable first line" for name in old)]

    def poll(self, wanted: Collection[WatchedProcess]) -> None:
        """Find new processes, and poll the ranks and the `wanted`. The rest, mostly workers, only now and then."""
        self._names = set(os.listdir(self.folder) if self._exists else ())
        for name in self._names:
            if name.endswith(spool.NOTES) and name.removesuffix(spool.NOTES) not in self.processes:
                self._discover(name.removesuffix(spool.NOTES))
        now = time.monotonic()
        for name, process in list(self.processes.items()):
            is_rank = name + spool.RING in self._names or bool(process.reader.notes.joins)
            if is_rank or process in wanted or now - process.polled_at > self._timings.non_rank_poll_period:
                process.poll()
            if self.is_owned and not is_rank and process not in wanted and self._is_obsolete(process, now):
                self.processes.pop(name).remove_files()

    def release(self, process: WatchedProcess) -> None:
        """Free the journal of a process that no open world needs."""
        process.reader.release()
        if self.is_owned:
            self.processes.pop(process.reader.name, process).remove_files()

    def close(self) -> None:
        """Close the descriptors that are held on the processes."""
        for process in self.processes.values():
            process.close()

    def _discover(self, name: str) -> None:
        reader = JournalReader(self.folder, name)
        reader.read()
        info = reader.notes.process
        if info is None:
            self._unreadable.setdefault(name, time.monotonic())
            return
        self._unreadable.pop(name, None)
        if info.boot == self._boot:  # another host's clock cannot be compared with this one's
            self.processes[name] = WatchedProcess(self.folder, reader, info, self._timings)
            _log.debug("found process %d, child of %d; its launcher's rank is %s", info.pid, info.parent, info.rank)

    def _is_obsolete(self, process: WatchedProcess, now: float) -> bool:
        if not process.settled or process.reader.notes.joins or process.gone_at is None:
            return False
        is_worker = any(p.info.pid == process.info.parent and p.reader.notes.joins for p in self.processes.values())
        return is_worker or now - process.gone_at > self._timings.non_rank_kept

    def _texts(self, suffix: str) -> list[str]:
        paths = (self.folder / name for name in sorted(self._names) if name.endswith(suffix))
        return [os.fsdecode(path.read_bytes()) for path in paths if path.exists()]
