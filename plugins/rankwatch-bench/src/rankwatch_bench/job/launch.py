"""Running a command's work: as one rank of a launcher's job, or as ranks that are started here."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import rankwatch
from rankwatch import CommError, LaunchError, RankwatchError
from rankwatch.backend import Offer
from rankwatch.launch import launched_as
from rankwatch.text import ranks
from rankwatch_bench.errors import BadInput
from rankwatch_bench.job.context import RankContext, Refused, print_error
from rankwatch_bench.job.side_channel import SideChannel

FAILED, REFUSED, FAULT = 1, 2, 3
_GRACE = 3.0

RankFunction = Callable[[RankContext], int]
"""What a rank does. It returns the exit status."""


@dataclass(frozen=True)
class LaunchOptions:
    """The flags that say where and how the ranks run."""

    backend: str | None
    nproc: int | None
    device: str | None
    timeout: float


def offer_for(options: LaunchOptions) -> Offer:
    """The chosen backend. It raises BadInput if that is missing, or if `--nproc` cannot be obeyed."""
    from rankwatch import tools

    try:
        offer = tools.offer(options.backend)
    except RankwatchError as error:
        raise BadInput(f"--backend: {str(error).replace('backend=NAME', '--backend NAME')}") from error
    if options.nproc and (place := launched_as()) and place[1] > 1:
        raise BadInput(
            f"--nproc {options.nproc}: a launcher has already made this process rank {place[0]} of {place[1]}."
            " Leave out --nproc, or unset the launcher's variables"
        )
    if options.nproc and offer.launcher and not shutil.which(offer.launcher[0], path=_path()):
        raise BadInput(f"--nproc: the {offer.name} backend starts its ranks with {offer.launcher[0]}, which is missing")
    return offer


def start(options: LaunchOptions, works: Sequence[RankFunction]) -> int:
    """Start a rank for each function, and return the exit status."""
    from rankwatch import tools

    offer = offer_for(options)
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "PATH": _path()}
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder, contextlib.ExitStack() as cleanup:
        for rank, work in enumerate(works):
            Path(folder, str(rank)).write_bytes(pickle.dumps(work))
        Path(folder, "options").write_bytes(pickle.dumps(replace(options, backend=offer.name)))
        for number in (signal.SIGTERM, signal.SIGHUP):  # or the ranks would outlive this process
            if signal.getsignal(number) == signal.SIG_DFL:
                cleanup.callback(signal.signal, number, signal.signal(number, lambda n, _: sys.exit(128 + n)))
        arguments = ["-m", "rankwatch_bench.job", folder]
        processes = cleanup.enter_context(
            tools.start_ranks(len(works), arguments, launcher=offer.launcher, environment=environment)
        )
        try:
            statuses = tools.wait_for_ranks(processes, grace=_GRACE)
        except KeyboardInterrupt:
            tools.wait_for_ranks(processes, _GRACE)  # they have had it too, and rank 0 saves what it has
            raise
    if killed := {rank: -status for rank, status in enumerate(statuses) if status and status < 0}:
        first = next(iter(killed.values()))
        who = offer.launcher[0] if offer.launcher else ranks(killed)
        print_error(f"{who} ended on signal {first}" + ("; memory may have run out" if first == signal.SIGKILL else ""))
        return FAILED
    return next(filter(None, statuses), 0)


def run_started(folder: Path) -> int:
    """Run the function that `start` has left for this rank. Only its owner can write to that folder."""
    options: LaunchOptions = pickle.loads((folder / "options").read_bytes())

    def work(context: RankContext) -> int:
        own: RankFunction = pickle.loads((folder / str(context.rank)).read_bytes())
        return own(context)

    return run_as_rank(options, work)


def run_as_rank(options: LaunchOptions, work: RankFunction) -> int:
    """Join the world, run the function, and return the exit status that all ranks share."""
    try:
        world = rankwatch.init(options.backend, timeout=options.timeout, abort_on_timeout=True)
    except RankwatchError as error:
        hint = " Or pass --nproc N." if isinstance(error, LaunchError) and not options.nproc else ""
        print_error(f"{error}{hint}")
        return REFUSED
    if options.nproc and world.size != options.nproc:
        print_error(
            f"--nproc {options.nproc}: the backend sees a world of {world.size}; it needs a launcher of its own"
        )
        return REFUSED
    try:
        with world:
            side_channel = SideChannel(world)
            try:
                status = work(RankContext(world, side_channel, options.device))
            except Refused:
                status = REFUSED
            status = side_channel.broadcast(status, int)
            side_channel.gather(True, bool)  # rank 0 may host the store, and leaves last
            return status
    except (CommError, BadInput) as error:
        print_error(f"rank {world.rank}: {str(error).removeprefix(f'rank {world.rank}: ').splitlines()[0]}")
        world.backend.stop(True)  # so that a launcher ends the ranks that wait for this one
        return FAILED


def _path() -> str:
    """pip puts mpiexec beside Python, in an environment that may not be active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
