"""The handle of a call: polling it, waiting for it, and what happens when a wait runs out."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Protocol

from rankwatch.backend import Request, Work
from rankwatch.comm import checks
from rankwatch.comm.recording import Part, WorldRecording, as_call
from rankwatch.comm.registry import LoadedBackend
from rankwatch.comm.rendezvous import Rendezvous
from rankwatch.errors import CommAborted, CommError, CommTimeout
from rankwatch.interrupts import is_the_jobs, raised_by_signal_handler
from rankwatch.record import labels
from rankwatch.report import terminal
from rankwatch.task import CommTask, GroupInfo, Label, State
from rankwatch.text import ranks, spell_labels
from rankwatch.threads import acquire

_WORTH_ASKING = 1.0
"""A shorter timeout is a way to poll. Its verdict is fetched only if it is read."""
_LONGEST_POLL = 0.1


class TaskOwner(Protocol):
    """What a task needs of its group."""

    name: str
    loaded: LoadedBackend
    pending: dict[Task, None]
    timeout: float
    abort_on_timeout: bool
    closed: bool
    rendezvous: Rendezvous | None

    @property
    def info(self) -> GroupInfo:
        """The group's name and members."""

    @property
    def recording(self) -> WorldRecording:
        """What records the group's calls."""

    def stream(self, device: str) -> int:
        """The recorder's number for the device's current stream."""

    def start_timeout_thread(self) -> None:
        """Keep the time from now on for the calls that only a stream waits for."""

    def report(self, task: Task, error: BaseException) -> None:
        """Have the group's next call raise the error of a task that nobody waits for."""

    def abort(self, reason: str = ...) -> None:
        """End the group's unfinished calls."""


class Task:
    """What a call with `async_op=True` returns. Leave its tensors alone until it has been waited for.

    task = group.all_reduce(x, async_op=True)
    task.wait(timeout=30)
    """

    __slots__ = ("_error", "_group", "_is_lost", "_labels", "_lock", "_ordered_at", "_parts", "_ran_out", "_requests")

    def __init__(self, group: TaskOwner, requests: Sequence[Request], parts: list[Part]) -> None:
        self._group = group
        self._requests = requests
        self._parts = parts
        self._labels = labels.current
        self._lock = threading.RLock()  # a signal handler may close the group in the middle of a wait
        self._error: BaseException | None = None
        self._ordered_at = 0.0
        self._ran_out = False
        self._is_lost = False
        """A wait ran out, and the caller was not merely trying."""

    @property
    def op(self) -> str:
        """The name of the op, or `batch` for several messages."""
        return self._requests[0].op if len(self._requests) == 1 else "batch"

    @property
    def labels(self) -> Mapping[str, Label]:
        """What `rankwatch.label` had set when the call was made."""
        return self._labels.values

    @property
    def state(self) -> State:
        """As last seen by a poll or a wait: started, finished, failed or aborted."""
        if self._error is not None:
            return State.ABORTED if isinstance(self._error, CommAborted) else State.FAILED
        return State.STARTED if self._parts else State.FINISHED

    @property
    def calls(self) -> tuple[CommTask, ...]:
        """The call's arguments, with global ranks. A batch has several."""
        return tuple(map(self._as_comm_task, self._requests))

    def __repr__(self) -> str:
        return f"<Task {self._spelled()}, {self.state.value}>"

    def poll(self) -> bool:
        """Whether it has finished. It never blocks, and raises CommError if the call has failed."""
        is_open = self._is_open()
        if self._error is not None:
            raise self._error
        for _, recorded in self._parts[:1]:
            if recorded:
                recorded.polled()
        return not is_open

    def wait(self, timeout: float | None = None) -> None:
        """Block until it has finished, or raise CommTimeout after `timeout` seconds, or else the group's timeout.

        On a GPU, `wait()` with no timeout does not block: it orders the current stream after the call.
        """
        if timeout is not None:
            self._block(checks.seconds(timeout, zero=True), chosen=True)
        elif (work := self._first_work) and work.on_device:
            self._order()
        else:
            self._block(self._group.timeout, chosen=False)

    def abort(self) -> None:
        """Give up an unfinished call. No backend can take one call back, so this aborts its whole group."""
        if self._is_certainly_open():
            self._group.abort()

    # The rest is for the task's own group.

    @property
    def _first_work(self) -> Work | None:
        for work, _ in self._parts:
            return work
        return None

    def _block(self, timeout: float, chosen: bool) -> None:
        deadline, broken = time.monotonic() + timeout, False
        held: list[bool] = []
        try:
            if acquire(self._lock, 0, held):
                left = timeout
            elif acquire(self._lock, timeout, held):
                left = max(0.0, deadline - time.monotonic())
            while held and self._parts and self._error is None and self._step(left, chosen):
                if self._parts:
                    left = max(0.0, deadline - time.monotonic())
        except CommTimeout as error:
            if raised_by_signal_handler(error):
                raise
            broken = True
        finally:
            if held:
                self._lock.release()
        is_open = bool(self._parts)  # first, as an abort sets the error and then drops the parts
        if self._error is not None:
            raise self._error
        if is_open:
            raise self._expire(timeout, chosen, broken=broken)

    def _step(self, timeout: float | None, chosen: bool) -> bool:
        """Poll the first unfinished part, or wait for it."""
        parts = self._parts
        if not parts:
            return False  # another thread has aborted it
        work, recorded = parts[0]
        if recorded and timeout is not None:
            recorded.waiting(timed=chosen)
        try:
            done = work.poll() if timeout is None else work.wait(timeout) if chosen else work.complete(timeout)
        except BaseException as error:
            ran_out = isinstance(error, CommTimeout) and timeout is not None
            if ran_out or is_the_jobs(error):
                if recorded:
                    recorded.waited()
                raise  # the call itself runs on
            self._fail(error)
            return False
        if done:
            # The part goes last: if a signal handler raises before that, the next step does all of this again.
            if recorded:
                recorded.finish(State.FINISHED)
            if len(parts) == 1:
                self._group.pending.pop(self, None)
            del parts[:1]
        elif recorded:
            recorded.waited()
        return done

    def _explain(self, error: BaseException | None) -> BaseException:
        """What to raise for a wait, made before this task was, that raised `error` or else ran out."""
        if error is not None and is_the_jobs(error):
            return error
        if error is not None and not isinstance(error, CommTimeout):
            self._fail(error)
        return self._error or self._expire(self._group.timeout, chosen=False, broken=error is not None)

    def _order(self) -> None:
        """It does not wait for the lock, which a thread in `wait(timeout=...)` holds until the call has ended."""
        held: list[bool] = []
        try:
            acquire(self._lock, 0, held)
            parts = self._parts
            for place, (work, recorded) in enumerate(parts.copy()):
                ordered = work.order()
                if held:
                    parts[place] = (ordered, recorded)
                if recorded:
                    recorded.waited(fence=self._group.stream(self._requests[0].device))
        finally:
            if held:
                self._lock.release()
        if self._error is not None:
            raise self._error
        self._start_timing()

    def _start_timing(self) -> None:
        """A stream now waits for it, and the host does not. The group's timeout counts from here."""
        if not self._ordered_at and self in self._group.pending:
            self._ordered_at = time.monotonic()
            self._group.start_timeout_thread()

    def _is_open(self, lock_timeout: float = 0.0) -> bool:
        """Poll it, unless another thread is at it for longer than `lock_timeout`. An error is kept for its owner."""
        held: list[bool] = []
        try:
            acquire(self._lock, lock_timeout, held)
            while held and self._error is None and self._step(None, chosen=False):
                pass
        finally:
            if held:
                self._lock.release()
        return bool(self._parts)

    def _is_certainly_open(self) -> bool:
        """As `_is_open`, but a finished call does not count as open because another thread is polling it."""
        return self._is_open(_LONGEST_POLL)

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._drop(State.FAILED if isinstance(error, CommError) else State.UNOBSERVED)
            if self._ordered_at:
                self._group.report(self, error)  # nobody will wait for it again

    def _cancel(self, reason: str) -> None:
        if self._parts and self._error is None:
            self._error = CommAborted(f"{self._spelled()} did not finish: the group was {reason}")
            self._drop(State.FAILED if self._is_lost else State.UNOBSERVED)

    def _drop(self, state: State) -> None:
        parts, self._parts = self._parts, []
        self._group.pending.pop(self, None)
        for _, recorded in list(parts):
            if recorded:
                recorded.finish(state)

    def _expire(self, timeout: float, chosen: bool, *, broken: bool = False, report: bool = False) -> CommTimeout:
        group = self._group
        aborts = broken or group.abort_on_timeout
        self._ran_out, self._is_lost = True, self._is_lost or aborts or not chosen
        ask = group.recording.verdict_source(timeout)
        message = f"rank {group.loaded.place.rank}: {self._spelled()} did not finish in {timeout:g} s."
        if self.op == "connect" and group.rendezvous and group.rendezvous.absent:
            message += f" {ranks(group.rendezvous.absent, 'has', 'have').capitalize()} not arrived."
        message += " The group is aborted." if aborts else ""
        message += "" if ask else " To learn why, use `rankwatch run` or rankwatch.attach()."
        error = CommTimeout(message, self, ask)
        # Before the abort, which ends the very waits that the verdict is about.
        if (aborts or timeout >= _WORTH_ASKING) and error.verdict and error.verdict.is_fault:
            error.args = (f"{message}\n\n{terminal.render(error.verdict)}".rstrip(),)
        if report:
            group.report(self, error)
        if aborts and not group.closed:  # `close` aborts by its own rules
            group.abort(f"aborted after a timeout of {timeout:g} s")
        return error

    def _as_comm_task(self, request: Request) -> CommTask:
        info, loaded = self._group.info, self._group.loaded
        call, backend = asdict(as_call(request, info.members)), loaded.transport(request)
        return CommTask(loaded.place.rank, group=info, state=self.state, backend=backend, labels=self.labels, **call)

    def _spelled(self) -> str:
        calls = [call.spelled for call in self.calls]
        what = calls[0] if len(calls) == 1 else f"batch of {', '.join(calls[:4])}{', ...' if calls[4:] else ''}"
        return f"{what} on {self._group}{spell_labels(self.labels)}"
