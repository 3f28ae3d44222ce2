"""paddle_forks.py RANKS [PYTHON -m] PROGRAM [ARGUMENT...]: a launcher that imports Paddle once, and forks its ranks."""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
import time

from rankwatch.frameworks import rank_variables


def rank_main(rank, size, port):
    os.environ.update({name: value for name, value in rank_variables(rank, size, port).items() if "PADDLE" in name})
    if os.environ.get("GPU") == "standin":
        import paddle_standin

        paddle_standin.install()
    elif os.environ.get("GPU") == "nccl":
        # The ranks share the first GPU. NCCL refuses two ranks of one host on one GPU, so each passes for a host.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", FLAGS_selected_gpus="0")
    time.sleep(0.15 * bool(rank))  # Paddle waits 3 s if rank 0's store is not up at its first try
    if sys.argv[3:4] == ["-m"]:
        sys.argv = sys.argv[4:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = sys.argv[2:]
        runpy.run_path(sys.argv[0], run_name="__main__")
    atexit._run_exitfuncs()  # which multiprocessing would leave out


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        size, port = int(sys.argv[1]), probe.getsockname()[1]
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
    if os.environ.get("GPU") != "nccl":  # CUDA does not survive a fork
        import paddle  # noqa: F401
    ranks = [multiprocessing.get_context("fork").Process(target=rank_main, args=(r, size, port)) for r in range(size)]
    for rank in ranks:
        rank.start()
    while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in alive])
    for rank in ranks:
        rank.terminate()
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
