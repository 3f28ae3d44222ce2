"""The processes that have left a journal in the spool."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from pathlib import Path

from rankwatch.journal import spool
from rankwatch.journal.questions import Question
from rankwatch.journal.reader import JournalReader
from rankwatch.watch.process import Watched

_BYSTANDER_PERIOD = 2.0
_BYSTANDER_KEPT = 600.0
_UNREADABLE_AFTER = 5.0


class Roster:
    """`owned` says that the spool is this watcher's, and may be tidied."""

    def __init__(self, folder: Path | None, *, owned: bool) -> None:
        self._exists = folder is not None
        self.folder = folder or Path()
        self.processes: dict[str, Watched] = {}
        self._owned = owned
        self._names: set[str] = set()
        self._unreadable: dict[str, float] = {}
        self._boot = spool.place()[0]

    @property
    def has_blind_spots(self) -> bool:
        """Some process could not record, so one without a journal may be a rank at work."""
        return any(name.endswith((spool.WARNING, spool.LACKS)) for name in self._names)

    def lacks(self) -> list[tuple[str, str]]:
        """Each framework that was imported without its adapter, and the Python that did so."""
        words = (text.partition("\n") for text in self._texts(spool.LACKS))
        return [(framework, python) for framework, _, python in words if python]

    def questions(self) -> list[Question]:
        return [Question(self.folder / name) for name in self._names if self._owned and name.endswith(spool.QUESTION)]

    def warnings(self) -> list[str]:
        found = self._texts(spool.WARNING)
        now = time.monotonic()
        old = (name for name, since in self._unreadable.items() if now - since > _UNREADABLE_AFTER or not self._owned)
        return [*filter(None, found), *(f"journal {name}{spool.NOTES} has no readable first line" for name in old)]

    def poll(self, wanted: Collection[Watched]) -> None:
        """Ranks and the `wanted` are polled each time. The rest, mostly workers, now and then."""
        self._names = set(os.listdir(self.folder) if self._exists else ())
        for name in self._names:
            if name.endswith(spool.NOTES) and name.removesuffix(spool.NOTES) not in self.processes:
                self._discover(name.removesuffix(spool.NOTES))
        now = time.monotonic()
        for name, process in list(self.processes.items()):
            is_rank = name + spool.RING in self._names or bool(process.reader.notes.joins)
            if is_rank or process in wanted or now - process.polled_at > _BYSTANDER_PERIOD:
                process.poll()
            if self._owned and not is_rank and process not in wanted and self._is_spent(process, now):
                self.processes.pop(name).remove_files()

    def release(self, process: Watched) -> None:
        process.reader.release()
        if self._owned:
            self.processes.pop(process.reader.name, process).remove_files()

    def close(self) -> None:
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
            self.processes[name] = Watched(self.folder, reader, info)

    def _is_spent(self, process: Watched, now: float) -> bool:
        if not process.settled or process.reader.notes.joins or process.gone_at is None:
            return False
        is_worker = any(p.info.pid == process.info.parent and p.reader.notes.joins for p in self.processes.values())
        return is_worker or now - process.gone_at > _BYSTANDER_KEPT

    def _texts(self, suffix: str) -> list[str]:
        paths = (self.folder / name for name in sorted(self._names) if name.endswith(suffix))
        return [os.fsdecode(path.read_bytes()) for path in paths if path.exists()]
