"""What rankwatch holds of a device is freed neither in a forked child nor at the interpreter's exit."""

import sys
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from watched import watch

from rankwatch import Call
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import Recorder, device, tracking

JOB = """
import gc, os, sys
from rankwatch import Call
from rankwatch.record import attach, device

class Event:
    def __init__(self, name):
        self.name = name

    def __del__(self, write=os.write):
        write(1, f"{self.name} ".encode())

class Mark(device.Mark):
    def __init__(self, name):
        self.event = Event(name)

    def query(self):
        return False

    def hold_up_current_stream(self):
        pass

attach.attach_from_environment()
recorder = attach.recorder
group = recorder.groups.enter("job", 0, 1)
for probe in (Mark("mark").passed, lambda work=Event("work"): None):
    recorder.started(recorder.begin(group, "nccl", Call("barrier"), stream=1), probe, waits_seen=True)
del probe
kept = [device.Ordered(Mark("ordered")), device.Captured(Event("captured"))]
Mark("dropped")
if sys.argv[1] == "fork":
    if not os.fork():
        del kept
        gc.collect()
        sys.exit()
    os.wait()
"""


@pytest.mark.parametrize("ending", ["fork", "exit"])
def test_only_what_a_running_rank_drops_is_freed(tmp_path, each_recorder, ending):
    run = watch(tmp_path, [sys.executable, "-c", JOB, ending])
    assert (run.status, run.out.split(), run.warnings) == (0, ["dropped"], [])


def test_mark_may_be_a_frozen_dataclass():
    @dataclass(frozen=True)
    class Mark(device.Mark):
        has_passed: bool

        def query(self):
            return self.has_passed

        def hold_up_current_stream(self):
            pass

    assert Mark(True).query()


def test_open_batch_lets_go_of_its_works_when_recording_stops(tmp_path):
    class Work:
        pass

    recorder = Recorder(str(tmp_path), Plugins(IN_RANKS, pytest.fail))
    streams = SimpleNamespace(current=lambda _: 0, capturing=bool, on_device=nullcontext)
    tracker = tracking.CallTracker(recorder, streams, tracking.Graphs(recorder, streams), pytest.fail)
    group = tracking.TrackedGroup(recorder.groups.enter("job", 0, 2))
    plan = tracking.plan_on_nccl(group, "nccl", Call("send", peer=1), True, tracking.NcclTraits(), True)
    tracker.batches.start()(None, None)
    held = weakref.ref(work := Work())
    tracker.begin(plan)(work, None)
    del work
    assert held() is not None
    recorder.guard.give_up(RuntimeError("a bug"))
    assert held() is None
