"""Recording at the process group's methods, which every eager call passes, and at the C++ ops that go round them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import paddle

from rankwatch import ANY, Call, State
from rankwatch.record import After, Batches, Patches, Record, Recorder, ignoring
from rankwatch_paddle import private
from rankwatch_paddle.record import calls
from rankwatch_paddle.record.calls import Spelling
from rankwatch_paddle.record.flights import Flights
from rankwatch_paddle.record.groups import Groups, Known

_MOST_CALLS = 1024
_FLOAT16 = (
    "Paddle's gloo gives wrong results when it reduces float16, and raises no error. Cast the tensor to float32 first."
)
_OUT_OF_STEP = (
    "Paddle's gloo pairs calls by how many each rank has made on the group, sends and receives included, so a message"
    " can hang a correct job in a group of three or more. Send on a group of the two ranks alone."
)


class Methods:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder = recorder
        self._groups = groups
        self._flights = flights
        self._batches = Batches(recorder)
        self._tasks: dict[Record, Any] = {}  # of the calls in open batches
        self._calls: dict[tuple[object, ...], Call] = {}
        self._warn = functools.cache(recorder.warn)

    def install(self, patches: Patches) -> None:
        around, owner = self._recorder.around, private.core.ProcessGroup
        for name in calls.METHODS:
            patches.wrap(owner, name, around(functools.partial(self._method, name)))
        patches.wrap(owner, private.START_BATCH, around(self._batches.start))
        patches.wrap(owner, private.END_BATCH, around(self._end_batch))
        for module, table in zip(private.operators(), (calls.OPERATORS, calls.OLDER_OPERATORS), strict=True):
            for name in table.keys() & vars(module).keys():  # builds differ in their ops
                patches.wrap(module, name, around(functools.partial(self._operator, table[name])))

    def _method(self, name: str, process_group: Any, /, *args: Any, **kwargs: Any) -> After | None:
        known = self._groups.lookup(process_group)
        outline = calls.outline((*args, *kwargs.values()))
        call = self._calls.get(key := (known, name, outline, *kwargs))
        if call is None:
            spelling = calls.METHODS[name]
            fewest, older = calls.OLDER_OVERLOADS.get(name, (0, spelling))
            spelling = older if len(args) + len(kwargs) < fewest else spelling
            call = self._describe(known, spelling, calls.bind(spelling, args, kwargs))
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            if call and outline is not None:
                self._calls[key] = call
        return self._begin(known, call, False) if call else None

    def _operator(self, spelling: Spelling, /, *args: Any, **kwargs: Any) -> After | None:
        given = calls.bind(spelling, args, kwargs)
        if not spelling.parameters:
            given = {name: value for name, value in itertools.pairwise(args) if isinstance(name, str)}
        id = given.get("ring_id", 0)
        known = self._groups.by_id(id) if isinstance(id, int) and given.get("nranks") != 1 else None
        if known and known.handle and not paddle.in_dynamic_mode():
            # It goes into a compiled program, whose runs are not seen; and another rank may run the same line eagerly.
            self._recorder.groups.stop_counting(known.handle)
            return None
        call = self._describe(known, spelling, given) if known else None
        return self._begin(known, call, True) if known and call else None

    def _describe(self, known: Known, spelling: Spelling, given: Mapping[str, Any]) -> Call | None:
        call = None
        with ignoring(AttributeError, IndexError, TypeError, ValueError):  # the call is about to refuse its arguments
            call = calls.describe(spelling, given, known.handle.info.members if known.handle else (), known.size)
        if call and known.backend == "gloo":
            self._mind_the_traps(known, call)
        return call

    def _begin(self, known: Known, call: Call, is_operator: bool) -> After | None:
        batch = self._batches.current() if known.backend == "nccl" else None
        record = self._flights.begin(known, self._groups.open_handle(known), call, batch)
        if record is None:
            return None

        def after(result: Any, error: BaseException | None) -> None:
            task = None if is_operator else result
            if error is not None:
                self._recorder.fail(record, error)
                if known.has_messages and known.size > 2 and "TIMEOUT" in str(error):
                    self._warn(_OUT_OF_STEP)
            elif batch is None:
                self._flights.launched(record, task)
            else:
                self._tasks[record] = task
                self._batches.add(batch, record)

        return after

    def _mind_the_traps(self, known: Known, call: Call) -> None:
        known.has_messages |= call.peer != ANY
        if call.dtype == "float16" and call.op in ("all_reduce", "reduce"):
            self._warn(_FLOAT16)

    def _end_batch(self, _process_group: Any, tasks: object = None) -> After | None:
        batch = self._batches.end()

        def after(_result: object, error: BaseException | None) -> None:
            for record in batch.records if batch else ():
                task = self._tasks.pop(record)
                if error is not None:
                    self._recorder.fail(record, error)
                elif task is None or tasks or task.is_sync():
                    self._flights.launched(record, task)
                else:  # Paddle records no event for a task that it is not handed here
                    self._recorder.finish(record, State.UNOBSERVED)

        return after
