"""Sorting processes into worlds. Worlds are never compared, so a doubtful process is left out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from rankwatch.journal.notes import Join
from rankwatch.task import State
from rankwatch.watch.process import Watched


@dataclass(frozen=True)
class Seat:
    process: Watched
    world: int | None
    """The process's own number for the world; None if it has yet to join."""

    @property
    def moved_on(self) -> bool:
        """It has joined a later world, to which its fate now belongs."""
        return self.world is not None and self.world < max(self.process.reader.notes.joins)

    @property
    def left_at(self) -> float | None:
        join = None if self.world is None else self.process.reader.notes.joins[self.world]
        return self.process.gone_at if join is None or join.left_at is None else join.left_at

    @property
    def left(self) -> bool:
        return self.left_at is not None


@dataclass(eq=False)
class World:
    rendezvous: str
    size: int
    began_at: float
    seats: dict[int, Seat] = field(default_factory=dict)

    @property
    def processes(self) -> list[Watched]:
        return [seat.process for seat in self.seats.values()]

    def admits(self, process: Watched, join: Join) -> bool:
        if (self.rendezvous, self.size) != (join.rendezvous, join.size) or join.rank in self.seats:
            return False
        # A restart may use the same port. Its processes start only after the last attempt's have gone.
        alive = (other.alive_after(process.info.started_at) for other in self.processes)
        return process not in self.processes and (not self.seats or any(alive))


class Worlds:
    def __init__(self) -> None:
        self.all: list[World] = []
        self._seated: dict[Watched, dict[int, World]] = {}

    def seat(self, processes: Iterable[Watched]) -> None:
        new = [
            (join.at, number, process, join)
            for process in processes
            if len(process.reader.notes.joins) > len(self._seated.get(process, ()))
            for number, join in process.reader.notes.joins.items()
            if number not in self._seated.get(process, ())
        ]
        for _, number, process, join in sorted(new, key=lambda entry: entry[:2]):
            seated, before = self._seated.setdefault(process, {}), process.reader.notes.joins.get(number - 1)
            if before and before.failed and number - 1 in seated:
                seated[number - 1].seats.pop(before.rank, None)  # it tries again
            fitting = [world for world in self.all if world.admits(process, join)]
            siblings = [w for w in fitting if any(other.info.parent == process.info.parent for other in w.processes)]
            if not fitting:
                self.all.append(World(join.rendezvous, join.size, join.at))
            seated[number] = (siblings or fitting or self.all[-1:])[0]
            seated[number].seats[join.rank] = Seat(process, number)


def latecomers(world: World, processes: Collection[Watched]) -> dict[int, Seat]:
    """Processes that should have joined a world and have not: by their launcher's word, or as the members' siblings."""
    if len(world.seats) in (0, world.size) or any(has_communicated(seat) for seat in world.seats.values()):
        return {}
    member = world.processes[0].info
    kin = [process for process in processes if process.info.program == member.program]
    free = [process for process in kin if _is_free(process) and process not in world.processes]
    found: dict[int, Watched] = {}
    # A rank's children inherit its variables, and it is older than they are.
    for process in sorted(free, key=lambda process: (process.gone_at is not None, process.info.started_at)):
        info = process.info
        if info.rank is not None and (info.launch, info.size) == (member.launch, world.size):
            found.setdefault(info.rank, process)
    if member.rank is None or any(seat.process.info.rank != rank for rank, seat in world.seats.items()):
        # multiprocessing starts them in the order of their ranks, which those that have joined must bear out.
        family = [p for p in kin if p.info.parent == member.parent and (p in free or p in world.processes)]
        family.sort(key=lambda process: (process.info.start_ticks, process.info.pid))
        in_order = len(family) == world.size and all(family[rank] is seat.process for rank, seat in world.seats.items())
        found = dict(enumerate(family)) if in_order else {}
    first_start = min(process.info.started_at for process in world.processes)
    return {
        rank: Seat(process, None)
        for rank, process in found.items()
        if rank not in world.seats and rank < world.size
        if process.gone_at is None or process.gone_at > first_start or process.info.parent == member.parent
    }


def stillborn(processes: Collection[Watched]) -> World | None:
    """The last launch whose ranks failed before any of them had joined."""
    launched = [process for process in processes if process.info.rank is not None]
    failed = [p for p in launched if (ending := p.ending(last_chance=True)) and ending.abnormal and _is_free(p)]
    if not failed:
        return None
    info = max(failed, key=lambda process: process.info.started_at).info
    launch = sorted((p for p in launched if p.info.launch == info.launch), key=lambda p: -p.info.started_at)
    if any(process.reader.notes.joins for process in launch):
        return None
    seats = {process.info.rank or 0: Seat(process, None) for process in launch}
    return World("", info.size or 0, info.started_at, seats)


def unjoined(processes: Collection[Watched]) -> World | None:
    """The latest launch's ranks, while none has joined. Other nodes' may be waiting for them."""
    launched = sorted((p for p in processes if p.info.rank is not None), key=lambda p: p.info.started_at)
    if not launched or any(p.reader.notes.joins and p.gone_at is None for p in processes):
        return None
    launch = [p for p in launched if p.info.launch == launched[-1].info.launch]
    # A rank's children inherit its variables, and it is older than they are.
    free = [p for p in launch if p.gone_at is None or ((ending := p.ending()) is None or ending.abnormal)]
    if not free or any(process.reader.notes.joins for process in launch):
        return None
    info = min(free, key=lambda process: (process.gone_at is not None, process.info.started_at)).info
    seats = {p.info.rank or 0: Seat(p, None) for p in reversed(free) if p.info.program == info.program}
    return World("", info.size or 0, info.started_at, dict(sorted(seats.items())))


def _is_free(process: Watched) -> bool:
    if process.gone_at is not None:
        ending = process.ending()
        return not process.reader.notes.joins and (process.reaped or ending is None or ending.abnormal)
    return all(join.left_at is not None for join in process.reader.notes.joins.values())


def has_communicated(seat: Seat) -> bool:
    """Then the absent ranks are running unseen, and a process that merely looks like one must not take the blame."""
    tasks = seat.process.reader.history(seat.world)
    return (
        any(task.state is State.FINISHED and task.flow == "all" and task.peers for task in tasks[:64])
        or len(tasks) > 64
    )
