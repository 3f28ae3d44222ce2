"""The adapter for filecomm. Any Python of a watched job may load it, so it does not import filecomm at the top."""

from rankwatch import Adapter, Call, Versions, hookimpl

RANKWATCH_API = 1


@hookimpl
def rankwatch_adapter():
    return Adapter(
        framework="filecomm",
        module="filecomm",
        packages=("rankwatch_filecomm",),
        versions=Versions(oldest=(1, 0), newest=(1, 2)),
        distribution="rankwatch-filecomm",
    )


@hookimpl
def rankwatch_instrument(framework, recorder):
    if framework != "filecomm":
        return
    import filecomm

    groups = {}

    def before(world, op, numbers):
        """Runs before each call, and returns what runs after it. An error in either never reaches the job."""
        if op == "init":
            recorder.join(str(world.folder), world.rank, world.size)
            groups[world] = recorder.declare("default", range(world.size))
        call = Call(op, "float64", len(numbers), "sum") if op == "all_reduce" else Call(op)
        record = recorder.begin(groups[world], "files", call)
        return lambda _result, error: recorder.settle(record, error)

    recorded = recorder.around(before)

    def record_call(proceed, world, op, numbers):
        return recorded(proceed)(world, op, numbers)

    filecomm.middleware.append(record_call)
