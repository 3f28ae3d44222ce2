"""From a call's return to its end: who waits for it, and when it has finished."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwatch import State
from rankwatch.record import After, InFlight, Patches, Recorder, ignoring
from rankwatch_torch import private, streams
from rankwatch_torch.private import c10d
from rankwatch_torch.record import ops
from rankwatch_torch.record.plans import Plan

_MOST_OUTPUTS = 1024
_MOST_ON_ONE_BUFFER = 16


def on_device(plan: Plan) -> contextlib.AbstractContextManager[object]:
    """A context in which the call's device is current, as events need. It opens no CUDA context on leaving."""
    is_current = not plan.is_on_nccl or plan.device.index == private.current_device()
    return contextlib.nullcontext() if is_current else torch.cuda.device(plan.device)


@dataclass(eq=False)
class TorchCall(InFlight):
    """A call or a batch that has been launched. It never holds its Work, which would keep its tensors alive."""

    plan: Plan = field(kw_only=True)
    future: Any = None
    work: weakref.ref[Any] | None = None
    has_unseen_wait: bool = False
    gave_its_future: bool = False
    was_waited_for: bool = False

    def probe(self) -> State | None:
        future = self.future
        if future is None or not future.done():
            return None
        if self.plan.is_on_host:
            self.future = None  # gloo's holds the outputs
        with ignoring(Exception):
            value = future.value()
            return State.FAILED if self.plan.is_on_nccl and int(value) else State.FINISHED
        return State.FAILED

    def wait_here(self, *, blocks: bool = False, timed: bool = False) -> After:
        """`wait`, by this thread or on its current stream."""
        with on_device(self.plan):
            is_ordered = self.plan.is_on_nccl and self.is_open and not streams.capturing()
            waited = self.wait(stream=streams.current() if is_ordered else 0, blocks=blocks or timed, timed=timed)

        def after(result: object, error: BaseException | None) -> None:
            with on_device(self.plan):
                waited(result, error)
            self.was_waited_for |= error is None
            if not self.is_open:
                self.future = None

        return after


class Works:
    """Finds the call behind a Work or an output tensor, when the job waits for it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[int, TorchCall] = {}
        self._by_output: dict[int, list[TorchCall]] = {}
        self._dropped: deque[TorchCall] = deque()
        self._forgetting = threading.RLock()
        # The caller gets the very object that we unboxed only if it is still alive then. So it is pinned, until
        # that thread's next call or wait, or for two ticks.
        self._pins: dict[int, object] = {}
        self._old_pins: dict[int, object] = {}
        self._futureless: set[tuple[str, str]] = set()
        self._get_future: Callable[[Any], Any] = c10d.Work.get_future

    def install(self, patches: Patches) -> None:
        observers: dict[str, Callable[..., After | None]] = {
            "wait": self._wait,
            "get_future": functools.partial(self._look, takes_future=True),
            "is_completed": self._look,
        }
        for name, observe in observers.items():
            patches.wrap(c10d.Work, name, functools.partial(self._method, name, self._recorder.shield(observe)))
        self._recorder.monitor.each_tick(self._tidy)
        self._recorder.journal.on_change(self._let_go_if_stopped)

    @property
    def has_open_call_on_host(self) -> bool:
        calls = (*self._calls.copy().values(), *(call for same in self._by_output.copy().values() for call in same))
        return any(call.plan.is_on_host and call.is_open for call in calls)

    def launched(self, call: TorchCall, work: Any, outputs: Iterable[int], *, is_synchronous: bool) -> None:
        """A synchronous call has ended if it is on the host, and else is ordered on the current stream."""
        self.unpin()
        plan = call.plan
        if work is not None:
            call.future = self._future(call, work)
            self._forget(id(work))
            # With no callback: what a signal handler raises in one is lost.
            call.work = weakref.ref(work)
            self._calls[id(work)], self._pins[threading.get_ident()] = call, work
        for address in () if is_synchronous else filter(None, outputs):
            earlier = self._by_output.get(address, [])[-_MOST_ON_ONE_BUFFER:]
            self._by_output[address] = [c for c in earlier if not (c is call or c.was_waited_for) and c.is_open] + [
                call
            ]
        if plan.is_on_nccl:
            with on_device(plan):
                call.launched(call.future and call.probe, fence=streams.current() if is_synchronous else 0)
        elif is_synchronous:
            self._recorder.finish(call.records[0])
        else:
            call.launched(call.probe)

    def unpin(self) -> None:
        for pins in filter(None, (self._pins, self._old_pins)):
            pins.pop(threading.get_ident(), None)

    def wait_for_outputs(self, _keys: object, tensors: Any) -> After:
        """Observes a wait for functional collectives, which names their outputs."""
        with private.plain_tensors():
            addresses = ops.addresses(tensors)
        calls = (call for address in addresses for call in self._by_output.pop(address, ()))
        return self._wait_for([call for call in calls if not call.was_waited_for], timed=False)

    def _wait(self, work: Any, timeout: object = None, *_args: object, **_kwargs: object) -> After | None:
        call = self._find(work)
        return self._wait_for([call], timed=bool(timeout)) if call else None

    def _wait_for(self, calls: list[TorchCall], *, timed: bool) -> After:
        self.unpin()
        waits = [call.wait_here(blocks=call.plan.wait_blocks, timed=timed) for call in calls]

        def after(result: object, error: BaseException | None) -> None:
            for waited in waits:
                waited(result, error)

        return after

    def _look(self, work: Any, *, takes_future: bool = False) -> None:
        if call := self._find(work):
            self.unpin()
            call.gave_its_future |= takes_future
            if call.plan.is_on_host or call.future:
                call.expect_unseen_wait()

    def _future(self, call: TorchCall, work: Any) -> Any:
        kind = (call.plan.backend, call.plan.call.op)
        if kind not in self._futureless:
            with ignoring(RuntimeError):
                if call.plan.is_on_nccl:  # NCCL's ordinary future is complete as soon as the call is queued
                    return work.get_future_result() if call.plan.has_result else None
                return self._get_future(work)
            self._futureless.add(kind)
        return None

    def _find(self, work: Any) -> TorchCall | None:
        call = self._calls.get(id(work))
        return call if call and call.work and call.work() is work else None

    def _forget(self, key: int) -> None:
        """Forget a call whose Work has been freed. The rest is left to the monitor."""
        with self._forgetting:
            call = self._calls.get(key)
            call = self._calls.pop(key) if call and call.work and call.work() is None else None
        if call and call.is_open:
            self._dropped.append(call)

    def _tidy(self) -> None:
        self._old_pins, self._pins = self._pins, {}
        for key in self._calls.copy():
            self._forget(key)
        while self._dropped:
            call = self._dropped.popleft()
            if call.plan.is_on_host or call.future:
                call.expect_unseen_wait()
            if call.plan.is_on_host and call.future is None and not call.records[0].blocked:
                self._recorder.finish(call.records[0], State.UNOBSERVED)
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

    def _method(self, name: str, before: Callable[..., After | None], original: Callable[..., Any]) -> Any:
        conclude, recover = self._recorder.guard.conclude, self._recorder.guard.recover

        def method(work: Any, *args: object, **kwargs: object) -> Any:
            after = None
            try:
                after = before(work, *args, **kwargs)
                result = original(work, *args, **kwargs)
                pending, after = after, None
                conclude(pending, result, None)
                return result
            except BaseException as error:
                conclude(after, None, error)
                recover(error)
                raise

        # For a Work subclassed in Python, pybind calls us back without end unless the calling frame has the
        # method's name and the object as its first argument. That is why `Recorder.around` does not serve.
        method.__code__ = method.__code__.replace(co_name=name)
        return method
