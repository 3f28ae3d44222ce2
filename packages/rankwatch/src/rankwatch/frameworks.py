"""What the frameworks call things. It is here, and not in their adapters, as a stored run is read without those."""

from __future__ import annotations

import re

SPELLINGS = {
    "": {"init": "init_process_group", "destroy": "destroy_process_group"},
    "paddle": {"init": "init_parallel_env"},
    "rankwatch": {"init": "rankwatch.init", "destroy": "close"},
}
"""The user's names for ops, by a task's backend."""

LAUNCH_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "PADDLE_MASTER")
"""Equal on the ranks of one launch."""

WATCHDOG_ABORT = re.compile(r"Watchdog caught collective|remote process exited|nccl(Remote|System)Error")
"""In the message with which NCCL's watchdog aborts a rank over a timeout or a lost peer."""

_DEVICE_ERROR = re.compile(r"\b(CUDA|HIP) (error|out of memory)|unhandled (cuda|hip) error|(Cuda|HIP) failure")


def device_error(message: str) -> str:
    """The part of an error's message that says that the rank's own GPU has faulted or is full, or nothing.

    NCCL's "Last error" is passed over: it is the last thing that the process warned of, however long ago.
    """
    found = _DEVICE_ERROR.search(re.split("Last [Ee]rror:", message, maxsplit=1)[0])
    return message[found.start() :] if found else ""


# The rest match the files of a stack.

LOADER = re.compile(r"/utils/data/dataloader\.py$|/paddle/io/(reader|dataloader/dataloader_iter)\.py$")
LOADER_WORKER = re.compile(r"/utils/data/_utils/worker\.py$|/paddle/io/dataloader/worker\.py$")
LOADER_FETCH = re.compile(r"/utils/data/_utils/fetch\.py$|/paddle/io/dataloader/fetcher\.py$")

UNSEEN_TRAFFIC = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous)\.py$|/torch/distributed/(_symmetric_memory|rpc|elastic/utils)/"
    r"|/paddle/distributed/(communication|auto_parallel|rpc)/|/paddle/base/executor\.py$"
    r"|pynccl|/(deep_ep|nvshmem|mpi4py)/"
)
"""Where a rank may wait for others in a call that no journal shows."""

REWRAPS = re.compile(r"/torch/distributed/pipelining/")
"""Where the job's exception is caught, and one that says less is raised from it."""

CHORES = re.compile(
    r"/utils/data/_utils/pin_memory\.py$|/_inductor/compile_worker/|/paddle/io/dataloader/dataloader_iter\.py$"
)
"""Where threads begin that never communicate."""
