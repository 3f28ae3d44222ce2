"""Bad input is refused before anything is sent. This process is rank 1 of three, and its peers do not exist."""

import math
import os
import pickle
import tempfile
from datetime import timedelta

import numpy
import pytest

import rankwatch
from rankwatch import BackendNotFound, GroupClosed, GroupConflict, InvalidArgument, NotAMember, Send, Unsupported
from rankwatch.backend import OPS, Offer, Support
from rankwatch.record import attach


@pytest.fixture
def plugins(installed, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(installed("backend"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("rankwatch.plugins.metadata.entry_points", only_the_example)
    for name, value in {"RANK": "1", "WORLD_SIZE": "3", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    attach.plugins.cache_clear()
    yield attach.plugins()
    attach.plugins.cache_clear()


def only_the_example(group, entry_points=rankwatch.plugins.metadata.entry_points):
    return entry_points(group=group, name="folder")


@pytest.fixture
def world(plugins, tmp_path):
    with rankwatch.init("folder", timeout=0.1) as world:
        yield world
    assert not any(path.is_file() for path in tmp_path.rglob("*")), "something was sent"


def offer(plugins, offer):
    hooks = {"RANKWATCH_API": 1, "rankwatch_backend": rankwatch.hookimpl(lambda self: offer)}
    plugins.register(type("Plugin", (), hooks)(), offer.name)


def ones(*shape, dtype="float32"):
    return numpy.ones(shape, dtype)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w: w.subgroup([0, 3]), "rank 3 is outside group default (ranks 0-2), whose members count from 0 to 2"),
        (lambda w: w.subgroup([-1, 1]), "rank -1 is outside"),
        (lambda w: w.subgroup([1, 2, 1]), "rank 1 is listed more than once"),
        (lambda w: w.subgroup([]), "at least one member"),
        (lambda w: w.subgroup("01"), "a list of ranks, not '01'"),
        (lambda w: w.subgroup([0, 1.0]), "rank is 1.0, and must be an integer"),
        (lambda w: w.subgroup([0, 1], "a\nb"), r"not 'a\nb'"),
        (lambda w: w.subgroup([0, 1], "default"), "the world's own name"),
        (lambda w: w.subgroup([0, 1], timeout=0), "timeout=0 is not"),
        (lambda w: w.subgroup([0, 1], timeout=math.nan), "timeout=nan is not"),
        (lambda w: w.subgroup([1, 2]).broadcast(ones(1), root=2), "root 2 is outside group [1,2]"),
        (lambda w: w.send(ones(1), 3), "peer 3 is outside"),
        (lambda w: w.recv(ones(1), 1), "peer 1 is this rank itself"),
        (lambda w: w.send(ones(1), 0, tag=-1), "tag -1 is outside"),
        (lambda w: w.all_reduce([1.0]), "not list"),
        (lambda w: w.all_reduce(ones(1), "mean"), "'mean' is no reduce op. Choose from: sum, avg"),
        (lambda w: w.all_reduce(ones(1), max), "pass its name"),
        (lambda w: w.all_gather(ones(2, 4), ones(4)), "shape (2, 4); 3 parts of shape (4,) need (3, 4) or (12,)"),
        (
            lambda w: w.all_gather(ones(3, dtype="int64"), ones(1)),
            "output's dtype is int64, and the input's is float32",
        ),
        (lambda w: w.reduce_scatter(ones(2), ones(5)), "the input has shape (5,)"),
        (lambda w: w.gather(None, ones(2), root=1), "this rank needs an output"),
        (lambda w: w.all_to_all(ones(4), ones(4)), "4 rows do not divide among 3 members"),
        (lambda w: w.all_to_all(ones(3), ones(3), [1, 1, 1], [1, 1, 2]), "input_splits is [1, 1, 2]"),
        (lambda w: w.all_to_all(ones(3), ones(3), [1, 1, 1], [1, 2, 0]), "own part does not fit: 2 elements"),
        (lambda w: w.all_to_all(*[ones(3)] * 2), "it cannot run in place"),
        (lambda w: w.batch([(ones(1), 0)]), "rankwatch.Send and rankwatch.Recv, not tuple"),
        (lambda w: rankwatch.label(step=ones(1)), "the label step is a ndarray"),
        (lambda w: rankwatch.label(text="x" * 200), "the limit is 200"),
        (lambda w: rankwatch.attach(stall_after=0), "stall_after=0"),
        (lambda w: rankwatch.attach(on_fault="abort"), "on_fault='abort'"),
    ],
)
def test_invalid_argument_is_named(world, call, words):
    with pytest.raises(InvalidArgument) as caught:
        call(world)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.all_gather(ones(3), ones(1)), "folder does not support all_gather. Backends that do: able/fast."),
        (lambda w: w.batch([Send(ones(1), 0)]), "folder does not support batch. Backends that do: able/fast."),
        (lambda w: w.broadcast(ones(1, dtype="int8")), "folder does not support int8. No installed backend does."),
        (lambda w: w.all_reduce(ones(1), "min"), "folder does not support the reduce op min. No installed backend"),
        (lambda w: w.connect("cuda"), "does not support tensors on cuda, only on cpu. Backends that do: able/fast."),
    ],
)
def test_unsupported_call_names_the_backends_that_would_do(plugins, world, call, message):
    offer(plugins, Offer("able", pytest.fail, [Support("cuda", "fast", OPS, ["float32"])]))
    with pytest.raises(Unsupported) as caught:
        call(world)
    assert message in str(caught.value)


def test_non_member_may_declare_a_group_and_not_use_it(world):
    rows = [world.subgroup(members, "row") for members in ([0, 2], [1])]
    assert [(row.rank, row.size, row.is_member) for row in rows] == [(-1, 2, False), (0, 1, True)]
    for use in (rows[0].barrier, rows[0].connect, lambda: rows[0].native, lambda: rows[0].all_reduce(ones(1))):
        with pytest.raises(NotAMember, match=r"rank 1 is not a member of group row \(ranks 0, 2\)"):
            use()


def test_one_name_stands_for_one_list_of_members_until_it_is_closed(world):
    group = world.subgroup([1, 0], "tp")
    assert world.subgroup(numpy.arange(2), "tp") is group
    with pytest.raises(GroupConflict, match=r"with ranks \[0, 1\], and now with ranks \[1, 2\]"):
        world.subgroup([1, 2], "tp")
    group.close()
    assert world.subgroup([1, 2], "tp").members == (1, 2)


def test_subgroup_counts_within_its_parent_and_inherits_its_options(world):
    inner = world.subgroup([1, 2], timeout=timedelta(minutes=1), abort_on_timeout=True).subgroup([0])
    assert (inner.members, inner.timeout, inner.abort_on_timeout) == ((1,), 60, True)


def test_closing_the_world_closes_every_group_and_init_starts_anew(world):
    pair = world.subgroup([0, 1], "tp")
    assert rankwatch.init() is world
    world.close()
    for use in (world.barrier, pair.barrier, pair.connect, lambda: world.subgroup([1])):
        with pytest.raises(GroupClosed, match=r"was closed\. Call rankwatch\.init again"):
            use()
    with rankwatch.init() as again:
        assert again is not world


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nccl", "no backend is called 'nccl'. Installed backends: folder, needy."),
        ("mpi", "the backend mpi is not installed.*-m pip install .*plugins/rankwatch-mpi"),
        ("needy", "cannot import what it needs .No module named 'absent'.*-m pip install absent-lib"),
        (None, "more than one backend is installed"),
    ],
)
def test_backend_that_cannot_be_had_is_named_with_its_install_command(plugins, name, words):
    offer(plugins, Offer("needy", lambda: __import__("absent"), [], requirement="absent-lib"))
    with pytest.raises(BackendNotFound, match=words):
        rankwatch.init(name)


def test_connecting_alone_names_the_absent_and_the_labels(plugins):
    with rankwatch.init(timeout=0.05) as world, rankwatch.label(step=3), pytest.raises(rankwatch.CommTimeout) as caught:
        world.barrier()
    error = caught.value
    assert "[step=3] did not finish in 0.05 s. Ranks 0, 2 have not arrived." in str(error)
    assert (error.task.op, error.task.labels, error.verdict) == ("connect", {"step": 3}, None)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def observe(plugins, **hooks):
    hooks = {f"rankwatch_{name}": rankwatch.hookimpl(hook) for name, hook in hooks.items()}
    plugins.register(type("Observer", (), {"RANKWATCH_API": 1, **hooks})(), "observer")


def test_without_a_watcher_a_plugin_sees_numbered_tasks_and_no_thread_is_started(plugins):
    seen, threads = [], os.listdir("/proc/self/task")
    observe(plugins, task_finished=lambda self, task: seen.append(task))
    with rankwatch.init() as world:
        alone = world.subgroup([1], "alone")
        alone.all_reduce(ones(2))
        alone.broadcast(ones(3), async_op=True).wait()
        assert set(os.listdir("/proc/self/task")) <= set(threads)
    calls = [(task.op, task.seq, task.count, task.root, task.state.value) for task in seen if task.backend == "folder"]
    assert calls == [("all_reduce", 1, 2, -1, "finished"), ("broadcast", 2, 3, 1, "finished")]


def test_call_that_no_plugin_observes_is_not_recorded_though_its_group_is(plugins, monkeypatch):
    seen = []
    observe(
        plugins,
        group_created=lambda self, group: seen.append(f"+{group.name}"),
        group_destroyed=lambda self, group: seen.append(f"-{group.name}"),
    )
    monkeypatch.setattr("rankwatch.comm.recording.WorldRecording.run", lambda *_: pytest.fail("it was recorded"))
    with rankwatch.init() as world:
        world.subgroup([1], "unused")
        world.subgroup([1], "alone").barrier()
    assert seen == ["+default", "+alone", "-alone", "-default"]
