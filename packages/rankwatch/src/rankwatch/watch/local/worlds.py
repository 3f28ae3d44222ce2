"""Sorting processes into worlds. Worlds are never compared, so a doubtful process is left out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from rankwatch.journal.notes import Join
from rankwatch.snapshot import History
from rankwatch.task import State
from rankwatch.watch.local.process import WatchedProcess


@dataclass(frozen=True)
class RankProcess:
    """A process in its role as a rank of one world."""

    process: WatchedProcess
    world: int | None
    """The process's own number for the world; None if it has yet to join."""

    @property
    def moved_on(self) -> bool:
        """Whether it has joined a later world, to which its ending now belongs."""
        return self.world is not None and self.world < max(self.process.reader.notes.joins)

    @property
    def left_at(self) -> float | None:
        """When it left this world, or ended."""
        join = None if self.world is None else self.process.reader.notes.joins[self.world]
        return self.process.gone_at if join is None or join.left_at is None else join.left_at

    @property
    def left(self) -> bool:
        """Whether it has left this world, or ended."""
        return self.left_at is not None

    @property
    def history(self) -> History:
        """Its tasks in this world."""
        return self.process.reader.history(self.world)

    @property
    def has_communicated(self) -> bool:
        """Whether a call with all ranks has gone through.

        Absent ranks are then running unseen, and a process that merely looks like one must not take the blame.
        """
        tasks = self.history
        return (
            any(task.state is State.FINISHED and task.flow == "all" and task.peers for task in tasks[:64])
            or len(tasks) > 64
        )


@dataclass(eq=False)
class LocalWorld:
    """The processes on this node that have joined one world."""

    rendezvous: str
    size: int
    began_at: float
    ranks: dict[int, RankProcess] = field(default_factory=dict)

    @property
    def processes(self) -> list[WatchedProcess]:
        """The process of each rank."""
        return [rank.process for rank in self.ranks.values()]

    def admits(self, process: WatchedProcess, join: Join) -> bool:
        """Return whether a join can be a join of this world."""
        if (self.rendezvous, self.size) != (join.rendezvous, join.size) or join.rank in self.ranks:
            return False
        # A restart may use the same port. Its processes start only after the last attempt's have gone.
        alive = (other.alive_after(process.info.started_at) for other in self.processes)
        return process not in self.processes and (not self.ranks or any(alive))


class LocalWorlds:
    """All worlds on this node, oldest first."""

    def __init__(self) -> None:
        self.all: list[LocalWorld] = []
        self._placed: dict[WatchedProcess, dict[int, LocalWorld]] = {}

    def place(self, processes: Iterable[WatchedProcess]) -> None:
        """Put each new join into its world, or into a new one."""
        new = [
            (join.at, number, process, join)
            for process in processes
            if len(process.reader.notes.joins) > len(self._placed.get(process, ()))
            for number, join in process.reader.notes.joins.items()
            if number not in self._placed.get(process, ())
        ]
        for _, number, process, join in sorted(new, key=lambda entry: entry[:2]):
            placed, before = self._placed.setdefault(process, {}), process.reader.notes.joins.get(number - 1)
            if before and before.failed and number - 1 in placed:
                placed[number - 1].ranks.pop(before.rank, None)  # it tries again
            fitting = [world for world in self.all if world.admits(process, join)]
            siblings = [w for w in fitting if any(other.info.parent == process.info.parent for other in w.processes)]
            if not fitting:
                self.all.append(LocalWorld(join.rendezvous, join.size, join.at))
            placed[number] = (siblings or fitting or self.all[-1:])[0]
            placed[number].ranks[join.rank] = RankProcess(process, number)


def expected_ranks(world: LocalWorld, processes: Collection[WatchedProcess]) -> dict[int, RankProcess]:
    """Return the processes that should have joined a world and have not.

    They are known by their launcher's variables, or as the members' siblings.
    """
    if len(world.ranks) in (0, world.size) or any(one.has_communicated for one in world.ranks.values()):
        return {}
    member = world.processes[0].info
    same_program = [process for process in processes if process.info.program == member.program]
    free = [process for process in same_program if _is_free(process) and process not in world.processes]
    found: dict[int, WatchedProcess] = {}
    # A rank's children inherit its variables, and it is older than they are.
    for process in sorted(free, key=lambda process: (process.gone_at is not None, process.info.started_at)):
        info = process.info
        if info.rank is not None and (info.launch, info.size) == (member.launch, world.size):
            found.setdefault(info.rank, process)
    if member.rank is None or any(one.process.info.rank != rank for rank, one in world.ranks.items()):
        # multiprocessing starts them in the order of their ranks, which those that have joined must bear out.
        siblings = [p for p in same_program if p.info.parent == member.parent and (p in free or p in world.processes)]
        siblings.sort(key=lambda process: (process.info.start_ticks, process.info.pid))
        in_order = len(siblings) == world.size and all(
            siblings[rank] is one.process for rank, one in world.ranks.items()
        )
        found = dict(enumerate(siblings)) if in_order else {}
    first_start = min(process.info.started_at for process in world.processes)
    return {
        rank: RankProcess(process, None)
        for rank, process in found.items()
        if rank not in world.ranks and rank < world.size
        if process.gone_at is None or process.gone_at > first_start or process.info.parent == member.parent
    }


def failed_before_init(processes: Collection[WatchedProcess]) -> LocalWorld | None:
    """Return the last launch whose ranks failed before any of them had joined."""
    launched = [process for process in processes if process.info.rank is not None]
    failed = [p for p in launched if (ending := p.ending(last_chance=True)) and ending.abnormal and _is_free(p)]
    if not failed:
        return None
    info = max(failed, key=lambda process: process.info.started_at).info
    launch = sorted((p for p in launched if p.info.launch == info.launch), key=lambda p: -p.info.started_at)
    if any(process.reader.notes.joins for process in launch):
        return None
    ranks = {process.info.rank or 0: RankProcess(process, None) for process in launch}
    return LocalWorld("", info.size or 0, info.started_at, ranks)


def unjoined(processes: Collection[WatchedProcess]) -> LocalWorld | None:
    """Return the latest launch's ranks, while none has joined."""
    launched = sorted((p for p in processes if p.info.rank is not None), key=lambda p: p.info.started_at)
    if not launched or any(p.reader.notes.joins and p.gone_at is None for p in processes):
        return None
    launch = [p for p in launched if p.info.launch == launched[-1].info.launch]
    # A rank's children inherit its variables, and it is older than they are.
    free = [p for p in launch if p.gone_at is None or ((ending := p.ending()) is None or ending.abnormal)]
    if not free or any(process.reader.notes.joins for process in launch):
        return None
    info = min(free, key=lambda process: (process.gone_at is not None, process.info.started_at)).info
    ranks = {p.info.rank or 0: RankProcess(p, None) for p in reversed(free) if p.info.program == info.program}
    return LocalWorld("", info.size or 0, info.started_at, dict(sorted(ranks.items())))


def _is_free(process: WatchedProcess) -> bool:
    if process.gone_at is not None:
        ending = process.ending()
        return not process.reader.notes.joins and (process.reaped or ending is None or ending.abnormal)
    return all(join.left_at is not None for join in process.reader.notes.joins.values())
