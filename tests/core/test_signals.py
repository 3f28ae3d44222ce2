"""Ctrl-C and SIGTERM reach the job once, leave no process behind, and leave a verdict."""

import os
import signal
import time

import hasty
import pytest
import toys
from watched import Run, until

COUNTS_SIGNALS = """
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
print(got)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the watcher", "to its process group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_job_gets_a_signal_once_and_may_finish_its_checkpoint(tmp_path, send, number):
    python, *_, script = toys.job(tmp_path, COUNTS_SIGNALS)
    with Run(tmp_path, [python, script], env=toys.env()) as run:
        run.wait_for("ready")
        send(run.process.pid, number)
        assert (run.wait().status, run.out, run.verdict["cause"]) == (0, f"ready\n[{number}]\n", "none")


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_interrupted_hang_leaves_its_verdict_and_no_process(tmp_path, send, number):
    with Run(tmp_path, toys.job(tmp_path, toys.HANGS), env=toys.env()) as run:
        run.wait_for("Cause: skipped")
        send(run.process.pid, number)
        assert (run.wait().status, run.leftovers) == (128 + number, [])
        assert (run.verdict["cause"], run.verdict["culprits"], run.verdict["final"]) == ("skipped", [1], True)


def test_ctrl_c_before_stall_after_names_the_rank_that_was_waited_for(tmp_path):
    log, watcher = tmp_path / "log", hasty.command(suspect_after=1.0, stack_period=0.5)
    command = toys.job(tmp_path, f"print('ready', flush=True){toys.STALLS}")
    with Run(tmp_path, command, env=toys.env(RANKWATCH_DEBUG_LOG=str(log)), watcher=watcher) as run:
        run.wait_for("ready")
        start = len(log.read_text())  # a rank may have been suspected while it was starting
        until(lambda: "suspected: rank 1" in log.read_text()[start:], "suspicion")
        os.killpg(run.process.pid, signal.SIGINT)
        assert (run.wait().verdict["cause"], run.verdict["culprits"]) == ("stalled", [1])
        assert run.lines[0].endswith("# !")


def test_ctrl_c_on_a_healthy_job_blames_no_one(tmp_path):
    body = "print('ready', flush=True)\nwhile True:\n    toy.collective('barrier')"
    with Run(tmp_path, toys.job(tmp_path, body), env=toys.env()) as run:
        run.wait_for("ready")
        os.killpg(run.process.pid, signal.SIGINT)
        assert (run.wait().status, run.verdict["cause"], run.leftovers) == (130, "none", [])


def test_stopping_and_resuming_the_whole_job_is_no_stall(tmp_path):
    body = "print('ready', flush=True)\nfor _ in range(6):\n    time.sleep(toy.rank / 10); toy.collective('barrier')"
    with Run(tmp_path, toys.job(tmp_path, body), "--stall-after", 2, env=toys.env()) as run:
        run.wait_for("ready")
        os.killpg(run.process.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(run.process.pid, signal.SIGCONT)
        assert run.wait().headlines == ["rankwatch: no fault in ranks 0-2"]
