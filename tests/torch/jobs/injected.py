"""The simulator's injected faults, in a world of one rank. Each check prints its name once it has passed."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

simgpu = ctypes.CDLL(None)
UNKNOWN = 999


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


def failure_is_returned_and_is_the_last_error_once():
    event, elapsed = ctypes.c_void_p(), ctypes.c_float()
    for name, arguments in {
        "cudaEventCreateWithFlags": (ctypes.byref(event), 0),
        "cudaEventRecord": (event, None),
        "cudaEventQuery": (event,),
        "cudaEventElapsedTime": (ctypes.byref(elapsed), event, event),
    }.items():
        assert simgpu.simgpu_fail(name.encode(), UNKNOWN, 0) == 0
        assert [simgpu[name](*arguments), simgpu.cudaGetLastError(), simgpu.cudaGetLastError()] == [UNKNOWN, UNKNOWN, 0]
        simgpu.simgpu_fail(name.encode(), 0, 0)
        assert simgpu[name](*arguments) == 0
        torch.cuda.synchronize()


def failure_spares_torch_by_choice():
    simgpu.simgpu_fail(b"cudaEventCreateWithFlags", UNKNOWN, 0)
    with pytest.raises(RuntimeError, match="unknown error"):
        torch.cuda.Event().record()
    simgpu.simgpu_fail(b"cudaEventCreateWithFlags", UNKNOWN, 1)
    torch.cuda.Event().record()
    assert simgpu.cudaEventCreateWithFlags(ctypes.byref(ctypes.c_void_p()), 0) == simgpu.cudaGetLastError() == UNKNOWN
    simgpu.simgpu_fail(b"cudaEventCreateWithFlags", 0, 0)


def function_that_cannot_fail_is_refused():
    assert {simgpu.simgpu_fail(name, UNKNOWN, 0) for name in (b"cudaTypo", b"ncclSend", b"cudaGetLastError")} == {-1}


def call_in_a_forked_child_is_logged():
    if not (child := os.fork()):
        os._exit(simgpu.cudaStreamQuery(None))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # cudaErrorInitializationError


def nccl_runs_out_of_memory_once_at_creation_and_at_a_launch():
    """Without torch, whose releases differ in what such an error aborts."""
    unique, comm, data = UniqueId(), ctypes.c_void_p(), ctypes.byref(ctypes.c_int8())
    simgpu.ncclGetUniqueId(ctypes.byref(unique))
    simgpu.ncclGetLastError.restype = ctypes.c_char_p
    for call, arguments, text in (
        (simgpu.ncclCommInitRank, (ctypes.byref(comm), 1, unique, 0), b"Failed to CUDA calloc 10485760 bytes"),
        (simgpu.ncclAllReduce, (data, data, ctypes.c_size_t(1), 0, 0, comm, None), b"Cuda failure 2 'out of memory'"),
    ):
        simgpu.simgpu_nccl_out_of_memory()
        assert (call(*arguments), simgpu.ncclGetLastError(None)) == (1, text)  # ncclUnhandledCudaError
        assert call(*arguments) == 0
    torch.cuda.synchronize()


def cut_holds_later_launches_until_the_abort():
    tensor, between = torch.ones(4, device="cuda"), torch.cuda.Event()
    dist.all_reduce(tensor)
    torch.cuda._sleep(10**8)
    dist.all_reduce(tensor)
    between.record()
    simgpu.simgpu_cut_links()
    dist.all_reduce(tensor)
    between.synchronize()
    time.sleep(0.3)
    assert not torch.cuda.current_stream().query()
    dist.group.WORLD.abort()
    torch.cuda.synchronize()


CHECKS = (
    failure_is_returned_and_is_the_last_error_once,
    failure_spares_torch_by_choice,
    function_that_cannot_fail_is_refused,
    call_in_a_forked_child_is_logged,
    nccl_runs_out_of_memory_once_at_creation_and_at_a_launch,
    cut_holds_later_launches_until_the_abort,
)

if __name__ == "__main__":
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for check in CHECKS:
        check()
        print(check.__name__, flush=True)
    print("done")
