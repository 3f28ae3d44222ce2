"""`rankwatch run`: attaching, the job's streams and status, and the run folder."""

import json
import shlex
import subprocess
import sys

import hasty
import pytest
import toys
from watched import KILL, Run, assert_fault, assert_healthy, rankwatch, watch


def test_verdict_is_short_complete_and_printed_last(tmp_path):
    run = watch(tmp_path, toys.job(tmp_path, toys.HANGS), *KILL, env=toys.env())
    assert_fault(run, "skipped", [1])
    last = run.err[run.err.rindex("rankwatch: rank 1 ") :]
    (process,) = run.verdict["processes"]
    assert f"({process['host']}, pid {process['pid']})" in last
    assert "if (toy.rank, step) == (1, 2):" in last and "ranks 0, 2  all_reduce" in last
    assert last.endswith(f"Details: {run.folder}/report.html\n") and len(last.splitlines()) <= 16
    assert run.status == 3 and not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -KILL $$", 137)])
def test_status_is_the_jobs(tmp_path, script, status):
    assert watch(tmp_path, ["sh", "-c", script]).status == status


def test_streams_and_arguments_reach_the_job_untouched(tmp_path):
    script = 'cat; printf "%s|" "$@"'
    done = rankwatch("run", "sh", "-c", script, "sh", "--dir", "a b", "$(x)", input="in\n", cwd=tmp_path)
    assert done.stdout == "in\n--dir|a b|$(x)|"
    assert len(list(tmp_path.glob("rankwatch-runs/*/verdict.json"))) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run"], 2, "No command"),
        (["run", "--", "no-such-command"], 127, "no-such-command: command not found"),
        (["run", "--", "/etc"], 126, "cannot run /etc"),
        (["run", "--stall-after", "soon", "--", "true"], 2, "--stall-after"),
        (["run", "--stall-after", "nan", "--", "true"], 2, "--stall-after"),
        (["run", "--kill-after", "-1", "--", "true"], 2, "--kill-after"),
        (["run", "--on-fault", "panic", "--", "true"], 2, "--on-fault"),
        (["run", "--colour", "--", "true"], 2, "--colour"),
        (["walk"], 2, "walk"),
        ([], 2, "Missing command"),
    ],
)
def test_bad_command_line_gets_one_line(tmp_path, arguments, status, words):
    done = rankwatch(*arguments, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status and words in line
    assert not list(tmp_path.iterdir())


def test_script_without_a_shebang_runs_as_from_a_shell(tmp_path):
    (tmp_path / "job").write_text('printf "%s" "$1"; exit 5')
    (tmp_path / "job").chmod(0o755)
    run = watch(tmp_path, ["./job", "a $(b)"])
    assert (run.status, run.out) == (5, "a $(b)")


def test_wrapped_builtins_still_pickle_and_do_not_bind(tmp_path):
    body = "import pickle\nassert pickle.loads(pickle.dumps(os.kill)) is os.kill\ntype('C', (), {'f': sys.exit})().f(0)"
    assert_healthy(watch(tmp_path, toys.job(tmp_path, body, ranks=1), env=toys.env()))


@pytest.mark.parametrize("leave", ["exit(0)", "raise SystemExit", "raise SystemExit('the loss is NaN')"])
def test_any_way_to_exit_gets_its_line(tmp_path, leave):
    command = toys.job(tmp_path, f"if toy.rank == 1:\n    {leave}  # !\ntoy.collective('barrier')")
    with Run(tmp_path, command, env=toys.env()) as run:
        run.wait_for("Cause: died")
        assert run.verdict["culprits"] == [1] and any(line.endswith("# !") for line in run.lines)


def test_job_without_ranks_is_said_to_have_none(tmp_path):
    run = watch(tmp_path, [sys.executable, "-c", "pass"])
    assert (run.status, run.verdict["cause"], run.headlines) == (0, "unknown", ["rankwatch: no rank was seen"])
    assert rankwatch("analyze", run.folder).returncode == 2


def test_python_that_lacks_the_adapter_is_named_with_what_to_install(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "distributed.py").touch()
    python = tmp_path / "other" / "bin" / "python"
    run = watch(tmp_path, [python, "-c", "import torch.distributed"])
    assert run.status == 0
    assert f"{python} imports torch and lacks rankwatch-torch. Install it with: {python} -m pip install /" in run.err


def test_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    command = toys.job(tmp_path, "assert sys.modules['sitecustomize'].MINE")
    assert_healthy(watch(tmp_path, command, env=toys.env(tmp_path / "site")))


def test_script_that_overwrites_pythonpath_is_still_watched(tmp_path):
    script = f"export PYTHONPATH={toys.env()['PYTHONPATH']}; {shlex.join(toys.job(tmp_path, toys.HANGS))}"
    assert_fault(watch(tmp_path, ["sh", "-c", script], *KILL), "skipped", [1])


def test_two_jobs_of_one_script_are_never_compared(tmp_path):
    first = toys.job(tmp_path, "toy.collective('barrier')", name="first.py")
    script = f"{shlex.join(first)}; {shlex.join(toys.job(tmp_path, toys.HEALTHY))}"
    assert_healthy(watch(tmp_path, ["sh", "-c", script], *KILL, env=toys.env()))


def test_restart_supersedes_a_fault_whose_verdict_and_evidence_are_kept(tmp_path):
    first = toys.job(tmp_path, "if toy.rank == 1:\n    raise ValueError('bad batch')", 2, "first.py")
    waits = "while ': closed' not in open('log').read():\n    time.sleep(0.05)"
    script = f"{shlex.join(first)}; {shlex.join(toys.job(tmp_path, waits, 2))}"
    run = watch(tmp_path, ["sh", "-c", script], env=toys.env(RANKWATCH_DEBUG_LOG="log"))
    earlier = json.loads((run.folder / "verdict-1.json").read_text())
    assert (earlier["cause"], earlier["culprits"], earlier["final"]) == ("died", [1], True)
    assert (run.status, run.verdict["cause"], run.verdict["attempt"]) == (0, "none", "2")
    assert run.verdict["notes"] == [f"attempt 1: {earlier['summary']}"]
    assert json.loads(rankwatch("analyze", run.folder / "attempts" / "1", "--json").stdout) == earlier


def test_ranks_that_live_and_die_between_two_looks_are_one_attempt(tmp_path):
    """Rank 0 has joined before rank 1 starts, so only its calls show that they lived at once."""
    body = """
        toy.collective("barrier")
        if toy.rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGSEGV)  # !
        toy.collective("barrier")
    """
    rank = shlex.join([sys.executable, toys.job(tmp_path, body)[-1]])
    script = f"""
        kill -STOP $PPID; export WORLD_SIZE=2 MASTER_PORT=1
        RANK=0 {rank} & first=$!
        until [ -e meet-1-0-init-0 ]; do sleep 0.01; done
        RANK=1 {rank}; kill -KILL $first; wait; kill -CONT $PPID; exit 1
    """
    verdict = watch(tmp_path, ["sh", "-c", script], env=toys.env()).verdict
    assert (verdict["cause"], verdict["culprits"], verdict["attempt"]) == ("died", [1], "1")
    assert verdict["coverage"] == {"expected": 2, "seen": 2}


def test_earlier_run_in_the_folder_is_neither_mixed_in_nor_lost(tmp_path):
    first = watch(tmp_path, toys.job(tmp_path, toys.HANGS), *KILL, env=toys.env()).verdict
    second = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), env=toys.env())
    assert_healthy(second)
    assert json.loads((second.folder / "verdict-1.json").read_text()) == first
    assert json.loads(rankwatch("analyze", second.folder / "attempts" / "1", "--json").stdout) == first


def test_unproven_verdict_ends_no_job_without_kill_after(tmp_path):
    command = toys.job(tmp_path, toys.STALLS)
    eager = hasty.command(kill_grace=0, provisional_grace=0, death_grace=0, restart_grace=0)
    with Run(tmp_path, command, "--stall-after", 1, "--on-fault", "kill", env=toys.env(), watcher=eager) as run:
        run.wait_for("Cause: stalled, not proven")
        with pytest.raises(subprocess.TimeoutExpired):
            run.process.wait(1)


@pytest.mark.parametrize("stall", ["time.sleep(600)", "__import__('ctypes').PyDLL(None).sleep(600)"])
def test_stack_is_read_where_py_spy_is_denied(tmp_path, stall):
    denied = hasty.command(before=hasty.WITHOUT_PY_SPY)
    command = toys.job(tmp_path, toys.STALLS.replace("time.sleep(600)", stall))
    run = watch(tmp_path, command, "--stall-after", 1, *KILL, env=toys.env(), watcher=denied)
    assert_fault(run, "stalled", [1], proven=False)


def test_terminal_escapes_in_the_jobs_text_stay_text(tmp_path):
    body = "if toy.rank == 1:\n    sys.stderr.close(); raise ValueError('\\x1b[2J')  # !\ntoy.collective('barrier')"
    with Run(tmp_path, toys.job(tmp_path, body), env=toys.env()) as run:
        run.wait_for("Cause: died")
        assert "ValueError: \\x1b[2J" in run.headlines[0]
        assert "\x1b" not in (run.folder / "report.txt").read_text()
