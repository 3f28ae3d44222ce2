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
