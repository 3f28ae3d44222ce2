"""Healthy jobs that look faulty, and victims that look like culprits."""

import shlex
import sys

import pytest
import toys
from watched import KILL, assert_fault, assert_healthy, watch


def test_errors_and_exits_that_the_job_catches_are_no_death(tmp_path):
    """The shell hides each rank's status, and the others run on after rank 0 has ended."""
    body = """
        import code, traceback
        if toy.rank == 0:
            code.InteractiveInterpreter().runsource("1 / 0")
            sys.excepthook(ValueError, ValueError("only printed"), None)
            time.sleep(1)
        toy.collective("barrier")
        try:
            sys.exit(2 if toy.rank == 0 else 0)
        except SystemExit as error:
            kept = error
        time.sleep(3 * toy.rank)
    """
    rank = shlex.join([sys.executable, toys.job(tmp_path, body)[-1]])
    script = f"export WORLD_SIZE=2 MASTER_PORT=1; RANK=0 {rank} & RANK=1 {rank}; wait"
    assert_healthy(watch(tmp_path, ["sh", "-c", script], *KILL, env=toys.env()))


def test_rank_that_nobody_needs_may_be_stopped_by_its_script(tmp_path):
    body = "toy.collective('barrier')\nif toy.rank == 0:\n    signal.pause()"
    rank = shlex.join([sys.executable, toys.job(tmp_path, body)[-1]])
    script = f"export WORLD_SIZE=2 MASTER_PORT=1; RANK=0 {rank} & RANK=1 {rank}; kill -KILL $!; wait"
    assert_healthy(watch(tmp_path, ["sh", "-c", script], *KILL, env=toys.env()))


def test_ranks_that_give_up_waiting_are_victims(tmp_path):
    body = """
        import faulthandler, threading
        def expire(*_):
            raise RuntimeError("too late")
        if toy.rank == 0:
            time.sleep(600)  # !
        elif toy.rank == 1:
            faulthandler.dump_traceback_later(5.5, exit=True)
        elif toy.rank == 2:
            threading.Timer(5.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        else:
            signal.signal(signal.SIGALRM, expire)
            signal.setitimer(signal.ITIMER_REAL, 5.5)
        toy.collective("barrier")
    """
    rank = shlex.join([sys.executable, toys.job(tmp_path, body)[-1]])
    launcher = f"""if True:
        import os, subprocess, time
        ranks = [subprocess.Popen(f"RANK={{n}} exec {rank}", shell=True) for n in range(4)]
        statuses = [rank.wait() for rank in ranks[1:]]
        ranks[0].terminate()
        raise SystemExit(ranks[0].wait())
    """
    run = watch(tmp_path, [sys.executable, "-c", launcher], env=toys.env(WORLD_SIZE="4", MASTER_PORT="1"))
    assert_fault(run, "stalled", [0], proven=False)


@pytest.mark.parametrize("rule", ["1 / 0", "return 'a fault'"])
def test_rule_that_fails_gives_unknown_with_the_reason(tmp_path, rule):
    source = f"@hookimpl\ndef rankwatch_diagnose(snapshot): {rule}"
    plugin = toys.install_plugin(tmp_path / "plugin", "rankwatch.tools", source)
    run = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), *KILL, env=toys.env(plugin))
    assert (run.status, run.out.count("done"), len(run.warnings), run.verdict["cause"]) == (0, 3, 1, "unknown")
    assert "extra raised in rankwatch_diagnose" in run.verdict["summary"]
