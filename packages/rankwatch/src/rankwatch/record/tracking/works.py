"""From a call's return to its end: who waits for it, and when it has finished."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwatch.record.guard import After
from rankwatch.record.inflight import InFlight
from rankwatch.record.patches import Patches
from rankwatch.record.recorder import Probe, Recorder
from rankwatch.record.tracking.plans import CallPlan, StreamApi
from rankwatch.task import State

_MOST_OUTPUTS = 1024
_MOST_ON_ONE_BUFFER = 16


@dataclass(eq=False)
class TrackedCall(InFlight):
    """A call or a batch that has been launched. It holds its Work weakly, as that would keep its tensors alive."""

    plan: CallPlan = field(kw_only=True)
    probe: Probe | None = None
    """Shows its end. It is dropped after that, as it may hold tensors."""
    work: weakref.ref[Any] | None = None
    gave_its_future: bool = False
    was_waited_for: bool = False

    def poll(self) -> State | None:
        """How it has ended, or None while it runs or if that cannot be seen."""
        probe = self.probe
        state = probe() if probe else None
        if state and self.plan.is_on_host:
            self.probe = None
        return state

    @property
    def is_dropped(self) -> bool:
        """Whether it had a Work, which has been freed."""
        return self.work is not None and self.work() is None


class Works:
    """Follows launched calls, and finds the one behind a Work or an output tensor when the job waits for it.

    A Work is the framework's handle on a call that runs on.
    """

    def __init__(self, recorder: Recorder, streams: StreamApi) -> None:
        self._recorder = recorder
        self._streams = streams
        self._calls: dict[int, TrackedCall] = {}
        self._by_output: dict[int, list[TrackedCall]] = {}
        self._dropped: deque[TrackedCall] = deque()
        self._forgetting = threading.RLock()
        # The caller gets the very object that an adapter has unboxed only if it is still alive then. So it is pinned,
        # until that thread's next call or wait, or for two ticks.
        self._pins: dict[int, object] = {}
        self._old_pins: dict[int, object] = {}

    def install(
        self,
        patches: Patches,
        work_class: type,
        *,
        waits: Iterable[str],
        polls: Iterable[str],
        futures: Iterable[str] = (),
        has_timeouts: bool = True,
    ) -> None:
        """Observe the methods of a Work that wait for it, ask whether it has ended, and give a future of it."""
        wait = self._wait if has_timeouts else self._wait_without_timeout
        for names, observer in ((waits, wait), (polls, self._poll), (futures, self._give_future)):
            for name in names:
                patches.wrap(work_class, name, self._recorder.guard.around_method(name, observer))
        self._recorder.monitor.each_tick(self._tidy)
        self._recorder.journal.on_change(self._let_go_if_stopped)

    @property
    def has_open_call_on_host(self) -> bool:
        """Whether a wait that only these observers would see may be yet to come."""
        calls = (*self._calls.copy().values(), *(call for same in self._by_output.copy().values() for call in same))
        return any(call.plan.is_on_host and call.is_open for call in calls)

    def launched(
        self, call: TrackedCall, work: Any, outputs: Iterable[int] = (), *, is_synchronous: bool, stream: int = 0
    ) -> None:
        """The backend has taken a call. A synchronous one has ended if it is on the host.

        On a device, the later work of `stream`, or else of the current one, runs after it.
        """
        self.unpin()
        plan = call.plan
        if work is not None:
            if id(work) in self._calls:
                self._forget(id(work))
            # With no callback: what a signal handler raises in one is lost.
            call.work = weakref.ref(work)
            self._calls[id(work)], self._pins[threading.get_ident()] = call, work
        for address in () if is_synchronous else filter(None, outputs):
            earlier = self._by_output.get(address, [])[-_MOST_ON_ONE_BUFFER:]
            awaited = [one for one in earlier if not (one is call or one.was_waited_for) and one.is_open]
            self._by_output[address] = [*awaited, call]
        if plan.is_on_nccl:
            with self._streams.on_device(plan.device):
                fence = (stream or self._streams.current()) if is_synchronous else 0
                call.launched(call.poll if call.probe else None, fence=fence)
        elif is_synchronous:
            self._recorder.finish(call.records[0])
        else:
            call.launched(call.poll)

    def unpin(self) -> None:
        """Let go of the last Work that this thread has launched."""
        for pins in filter(None, (self._pins, self._old_pins)):
            pins.pop(threading.get_ident(), None)

    def begin_wait(self, call: TrackedCall, *, blocks: bool = False, timed: bool = False) -> After:
        """This thread, or its current stream, is about to wait for a call. What it returns takes the outcome."""
        plan, streams = call.plan, self._streams
        if plan.is_on_nccl:
            with streams.on_device(plan.device):
                stream = streams.current() if call.is_open and not streams.capturing() else 0
                waited = call.wait(stream=stream, blocks=blocks or timed, timed=timed)
        else:
            waited = call.wait(blocks=blocks or timed, timed=timed)

        def after(result: object, error: BaseException | None) -> None:
            if plan.is_on_nccl:
                with streams.on_device(plan.device):
                    waited(result, error)
            else:
                waited(result, error)
            call.was_waited_for |= error is None
            if not call.is_open:
                call.probe = None

        return after

    def begin_wait_for_outputs(self, addresses: Sequence[int]) -> After:
        """`begin_wait` for the calls that write to these addresses."""
        self.unpin()
        calls = [call for address in addresses for call in self._by_output.pop(address, ()) if not call.was_waited_for]
        waits = [self.begin_wait(call, blocks=call.plan.wait_blocks) for call in calls]

        def after(result: object, error: BaseException | None) -> None:
            for waited in waits:
                waited(result, error)

        return after

    def _wait(self, work: Any, timeout: object = None, *_args: object, **_kwargs: object) -> After | None:
        call = self._find(work)
        return self.begin_wait(call, blocks=call.plan.wait_blocks, timed=bool(timeout)) if call else None

    def _wait_without_timeout(self, work: Any, *_args: object, **_kwargs: object) -> After | None:
        return self._wait(work) if self._calls else None

    def _poll(self, work: Any) -> None:
        call = self._find(work)
        if call and (call.plan.is_on_host or call.probe):
            call.expect_unseen_wait()

    def _give_future(self, work: Any) -> None:
        if call := self._find(work):
            call.gave_its_future = True
            self._poll(work)

    def _find(self, work: Any) -> TrackedCall | None:
        """The call of a Work that the job has got hold of, which so needs its pin no more."""
        call = self._calls.get(id(work))
        if call and call.work and call.work() is work:
            self.unpin()
            return call
        return None

    def _forget(self, key: int) -> None:
        """Forget a call whose Work has been freed. The rest is left to the monitor."""
        with self._forgetting:
            call = self._calls.get(key)
            call = self._calls.pop(key) if call and call.is_dropped else None
        if call and call.is_open:
            self._dropped.append(call)

    def _tidy(self) -> None:
        self._old_pins, self._pins = self._pins, {}
        for key, call in self._calls.copy().items():
            if call.plan.is_on_nccl and not call.is_open:
                call.probe = None  # which may hold the Work
            self._forget(key)
        while self._dropped:
            call = self._dropped.popleft()
            if call.plan.is_on_host or call.probe:
                call.expect_unseen_wait()
            if call.plan.is_on_host and call.probe is None and not call.records[0].blocked:
                call.finish(State.UNOBSERVED)
        for place, (address, calls) in enumerate(reversed(self._by_output.copy().items())):
            # A task whose end cannot be seen stays for the wait that may still come.
            over = all(record.is_over for call in calls for record in call.records)
            if (over or place >= _MOST_OUTPUTS) and self._by_output.get(address) is calls:
                self._by_output.pop(address, None)

    def _let_go_if_stopped(self) -> None:
        """No tick follows, and Works and futures hold tensors."""
        if not self._recorder.guard.enabled:
            for held in (self._calls, self._by_output, self._dropped, self._pins, self._old_pins):
                held.clear()
