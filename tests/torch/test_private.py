"""Each private name of torch that the adapter leans on. After an upgrade of torch, these fail first."""

import inspect
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

from rankwatch_torch import private
from rankwatch_torch.record import ops


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_c10d_op_is_known():
    assert len(ops.schemas()) > 15 and [name for name, schema in ops.schemas().items() if not schema.is_known] == []


@pytest.mark.parametrize("name", ops.schemas())
def test_schema_matches_the_op(name):
    schema, arguments = ops.schemas()[name], getattr(torch.ops.c10d, name).default._schema.arguments
    assert arguments[schema.group].name == "process_group"
    assert "barrier" in schema.op or "Tensor" in str(arguments[schema.data].type)
    assert (schema.reduce_op >= 0) == ("reduce" in schema.op)
    assert (schema.root >= 0) == (schema.op in ("broadcast", "reduce", "gather", "scatter"))
    assert (schema.peer >= 0) == (name in ("send", "recv_"))
    assert (schema.tag >= 0) == (schema.op in ("send", "recv"))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [(private.CREATE_GROUP, {"group_name", "global_ranks_in_group", "group_desc"}), (private.ABORT_GROUP, {"group"})],
)
def test_group_function_has_the_parameters_that_are_read(name, parameters):
    assert parameters <= inspect.signature(getattr(private.c10d, name)).parameters.keys()


def test_batch_methods_belong_to_the_group_class():
    assert {private.START_BATCH, private.END_BATCH} <= vars(dist.ProcessGroup).keys()


def test_reduce_op_gives_its_number_inside_a_kernel(world):
    seen, library = [], private.library("c10d")

    def describe(run):
        def kernel(*args):
            schema = ops.schemas()["allreduce_"]
            seen.append(ops.describe(schema, ops.read(schema, args[1:], None), ()))
            return run(*args)

        return kernel

    private.add_kernel(library, "allreduce_", describe)
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.BXOR):
        dist.all_reduce(torch.ones(1, dtype=torch.int32), op)
    private.remove_kernels(library)
    assert [call.reduce_op for call in seen] == ["sum", "max", "bxor"]


def test_time_estimator_uses_the_backends_methods():
    source = inspect.getsource(private.c10d._time_estimator)
    assert private.START_ESTIMATE in source and private.END_ESTIMATE in source
    assert private.backends_with(private.START_ESTIMATE, private.END_ESTIMATE) or not dist.is_nccl_available()


def test_members_and_backends_of_a_group(world):
    assert (private.members_of(world), private.backends_of(world)["cpu"]) == ([0], "gloo")
    assert private.members_of(object()) is None


def test_group_made_by_hand_is_known_to_c10d_until_it_is_destroyed(world):
    group = private.make_group(dist.HashStore(), "by-hand", "tp", [0], 0, {"cpu": "gloo"}, timedelta(seconds=9))
    assert (dist.get_process_group_ranks(group), dist.get_backend(group), group.group_desc) == ([0], "gloo", "tp")
    assert group in private.live_groups() and private.named_groups() == [world]
    assert isinstance(private.backend_on_cpu(group), dist.ProcessGroupGloo)
    assert torch.ops._c10d_functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", "by-hand")
    )
    private.destroy_group(group)
    assert group not in private.live_groups() and private.members_of(group) is None


def test_default_store_is_the_worlds(world):
    private.default_store().set("key", "value")
    store = world.get_group_store() if hasattr(world, "get_group_store") else private.c10d._world.pg_map[world][1]
    assert private.is_imported() and store.get("key") == b"value"


def test_kernel_sees_calls_until_it_is_removed():
    seen, library = [], private.library(private.FUNCTIONAL)
    private.add_kernel(library, "wait_tensor", lambda run: lambda *args: seen.append(args[1]) or run(*args))
    tensor = torch.ones(1)
    assert torch.ops._c10d_functional.wait_tensor(tensor).item() == 1
    private.remove_kernels(library)
    torch.ops._c10d_functional.wait_tensor(tensor)
    assert seen == [tensor]


def test_hidden_function_is_not_compiled():
    graphs = []

    def hidden(x):
        return x + 1

    private.hide_from_compiler(hidden)
    compiled = torch.compile(lambda x: hidden(x), backend=lambda graph, _inputs: graphs.append(graph) or graph)
    assert (compiled(torch.ones(1)).item(), graphs) == (2, [])


def test_plain_tensors_run_no_torch_function():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_args, **_kwargs):
            pytest.fail("it ran")

    tensor = torch.ones(3).as_subclass(Loud)
    with private.plain_tensors():
        assert tensor.numel() == 3


def test_fake_tensors_are_told_from_real_ones():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert list(map(private.is_fake, (fake, torch.ones(1, device="meta"), torch.ones(1)))) == [True, True, False]


def test_backward_pass_has_an_identity_an_end_and_a_frame():
    events = []

    def hook(_gradient):
        events.extend([private.backward_pass() is not None, sys._getframe(1).f_code is private.backward_code()])
        private.at_end_of_backward(lambda: events.append("end"))

    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(hook)
    tensor.sum().backward()
    assert (events, private.backward_pass()) == ([True, True, "end"], None)
