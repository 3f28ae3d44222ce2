"""A job ends as it would without rankwatch, and `--on-fault kill` ends the faulty world alone."""

import os
import shlex
import signal
import sys
import time

import hasty
import pytest
import toys
from nodes import Nodes
from watched import KILL, SUPPORT, Run, until, watch

SAVES_WHEN_TOLD = """
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
print("ready", flush=True)
while not told:
    time.sleep(0.01)
time.sleep(1)
print("saved", flush=True)
"""
RUNS_UNTIL_TOLD = """
while not os.path.exists("go"):
    time.sleep(0.01)
toy.collective("barrier")
print("done", flush=True)
"""


def test_last_checkpoint_outlives_the_shell_that_a_signal_ends(tmp_path):
    script = f"{shlex.join(toys.job(tmp_path, SAVES_WHEN_TOLD))}; echo finished"
    with Run(tmp_path, ["sh", "-c", script], env=toys.env(), watcher=hasty.command(signal_spread=0.3)) as run:
        until(lambda: run.out.count("ready") == 3, "ranks")
        time.sleep(0.8)  # for the watcher to see them
        os.killpg(run.process.pid, signal.SIGTERM)
        assert (run.wait().status, run.out.count("saved"), run.verdict["cause"]) == (143, 3, "none")
        assert "its ranks run on" in run.err


def test_process_that_is_no_rank_is_left_running(tmp_path):
    script = "(trap '' TERM; echo ready; sleep 60) & wait"
    with Run(tmp_path, ["sh", "-c", script]) as run:
        run.wait_for("ready")
        os.killpg(run.process.pid, signal.SIGTERM)
        assert run.wait().status == 143 and run.leftovers


def test_job_that_handles_ctrl_c_twice_runs_on_and_its_later_fault_is_named(tmp_path):
    body = """
        got = []
        signal.signal(signal.SIGINT, lambda *_: got.append(print("handled", flush=True)))
        print("ready", flush=True)
        while len(got) < 2:
            time.sleep(0.01)
        time.sleep(1.2)
        toy.collective("barrier")
        raise ValueError  # !
    """
    python, *_, script = toys.job(tmp_path, body)
    with Run(tmp_path, [python, script], env=toys.env(), watcher=hasty.command(interrupt_grace=0.1)) as run:
        for word in ("ready", "handled"):
            run.wait_for(word)
            os.killpg(run.process.pid, signal.SIGINT)
        assert (run.wait().status, run.verdict["cause"]) == (1, "died") and run.lines[0].endswith("# !")


def test_cancelling_a_hung_job_keeps_its_verdict(tmp_path):
    body = """
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(signal.alarm(2)))
        while toy.rank == 1 and not told:
            time.sleep(0.01)
        toy.collective("barrier" if told else "all_reduce")
    """
    with Run(tmp_path, toys.job(tmp_path, body), "--stall-after", 1, env=toys.env()) as run:
        run.wait_for("Cause: stalled")
        os.killpg(run.process.pid, signal.SIGTERM)
        assert (run.wait().verdict["cause"], run.verdict["culprits"]) == ("stalled", [1])


def test_stall_is_looked_into_without_a_signal(tmp_path):
    """Where py-spy is denied, and the rank holds the GIL."""
    denied = hasty.command(before=hasty.WITHOUT_PY_SPY)
    body = """
        signal.signal(signal.SIGURG, lambda *_: print("signalled"))
        if toy.rank == 1:
            __import__("ctypes").PyDLL(None).sleep(4)
        toy.collective("barrier")
    """
    run = watch(tmp_path, toys.job(tmp_path, body), "--stall-after", 1, env=toys.env(), watcher=denied)
    assert "Cause: stalled" in run.err and (run.status, run.out) == (0, "")


def test_fault_spares_another_world_of_the_same_command(tmp_path):
    bad, good = toys.job(tmp_path, toys.HANGS, 2, "bad.py"), toys.job(tmp_path, RUNS_UNTIL_TOLD, 2, "good.py")
    script = f"{shlex.join(good)} & {shlex.join(bad)}; touch go; wait"
    run = watch(tmp_path, ["sh", "-c", script], *KILL, env=toys.env())
    assert (run.status, run.out.count("done"), run.leftovers) == (3, 2, [])
    assert "Cause: skipped" in run.err


def test_launcher_that_has_a_rank_of_its_own_is_ended_with_its_job(tmp_path):
    script = f"{shlex.join(toys.job(tmp_path, toys.HANGS))}; echo went on"
    run = watch(tmp_path, ["sh", "-c", script], *KILL, env=toys.env(RANK="0", WORLD_SIZE="1"))
    assert (run.status, run.out, run.leftovers) == (3, "", [])


@pytest.mark.parametrize("places", [["0 1"], ["0", "1"]], ids=["on one node", "on two"])
def test_fault_spares_another_job_in_the_same_folder(tmp_path, places):
    with Nodes(tmp_path) as nodes:
        for port, (name, body, layout) in enumerate([("good", RUNS_UNTIL_TOLD, places), ("bad", toys.HANGS, "01")]):
            toys.job(tmp_path, body, name=f"{name}.py")
            for ranks in layout:
                command = [sys.executable, SUPPORT / "launcher.py", 2, f"{name}.py"]
                nodes.start(command, *KILL, env=toys.env(RANKS_HERE=ranks, MASTER_PORT=str(port)))
        *good, first, second = nodes.runs
        assert [run.wait().status for run in (first, second)] == [3, 3] and "Cause: skipped" in first.err
        (tmp_path / "go").touch()
        for run in good:
            assert run.wait().status == 0 and all("no fault" in line for line in run.headlines)
