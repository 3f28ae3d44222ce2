"""What rankwatch holds of a device is freed neither in a forked child nor at the interpreter's exit."""

import sys

import pytest
from watched import watch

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
