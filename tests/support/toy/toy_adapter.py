import os
import sys

from rankwatch import Adapter, Call, hookimpl
from rankwatch.record import Patches

RANKWATCH_API = 1


@hookimpl
def rankwatch_adapter():
    return Adapter("toy", "toy")


@hookimpl
def rankwatch_instrument(framework, recorder):
    if framework != "toy":
        return
    toy, groups = sys.modules["toy"], []

    def begin(call):
        record = recorder.begin(groups[-1], "toy", call)
        return lambda _result, error: recorder.settle(record, error)

    def init():
        recorder.join(os.environ.get("MASTER_PORT"), toy.rank, toy.size)
        groups.append(recorder.declare("default", range(toy.size)))
        return begin(Call("init"))

    patches = Patches()
    patches.wrap(toy, "init", recorder.around(init))
    patches.wrap(toy, "collective", recorder.around(lambda op, count=1: begin(Call(op, "float32", count))))
