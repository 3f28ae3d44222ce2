"""RANKWATCH_DEBUG_LOG: the watcher's log, which neither the job nor the terminal notices."""

import os
import sys

import hasty
import pytest
import toys
from watched import KILL, Run, assert_fault, assert_healthy, until, unwatched, watch

HAS_NO_HANDLER = """
import logging
assert not logging.getLogger("rankwatch").handlers and not logging.getLogger().handlers
assert not any(os.path.realpath(f"/proc/self/fd/{n}").endswith("debug.log") for n in os.listdir("/proc/self/fd"))
"""


def test_log_tells_how_the_verdict_came_about_and_stays_out_of_the_ranks(tmp_path):
    (log := tmp_path / "debug.log").write_text("earlier\n")
    env = toys.env(RANKWATCH_DEBUG_LOG=str(log))
    run = watch(tmp_path, toys.job(tmp_path, HAS_NO_HANDLER + toys.HANGS), *KILL, env=env)
    assert_fault(run, "skipped", [1])
    text = log.read_text()
    steps = ("earlier\n", "started ", "found process", "new attempt", "found skipped", "announced: rank 1", "ended 4 ")
    places = [text.index(step) for step in steps]
    assert places == sorted(places) and "rankwatch.watch" not in run.err


def test_log_is_private_and_holds_no_secret_and_no_escape(tmp_path):
    bug = """
import os
from rankwatch.journal.reader import JournalReader
def read(*_):
    raise ValueError(os.environ["HF_TOKEN"] + " \\x1b[2J https://me:" + "hid" + "den@store")
JournalReader.read = read
"""
    log = tmp_path / "debug.log"
    env = toys.env(RANKWATCH_DEBUG_LOG=str(log), HF_TOKEN="hidden-in-environment")
    command = [*toys.job(tmp_path, toys.HEALTHY), "--password", "hidden-in-argument"]
    assert watch(tmp_path, command, env=env, watcher=hasty.command(before=bug)).status == 0
    text = log.read_text()
    assert "Traceback" in text and "ValueError: REDACTED \\x1b[2J https://REDACTED@store" in text
    assert "hidden" not in text and not log.stat().st_mode & 0o077


def test_watcher_of_attach_logs_too(tmp_path):
    log = tmp_path / "debug.log"
    (tmp_path / "job.py").write_text("import rankwatch; rankwatch.attach('run')\nimport toy; toy.init()")
    assert unwatched(tmp_path, [sys.executable, "job.py"], env=toys.env(RANKWATCH_DEBUG_LOG=str(log))).status == 0
    until(lambda: "last verdict: no fault" in log.read_text(), "last line")


@pytest.mark.parametrize("path", ["absent/debug.log", "unread-pipe", "/dev/full"])
def test_log_that_cannot_be_written_costs_one_warning(tmp_path, path):
    os.mkfifo(tmp_path / "unread-pipe")
    with Run(tmp_path, ["sh", "-c", "exit 7"], env={"RANKWATCH_DEBUG_LOG": path}) as run:
        (warning,) = run.wait().warnings
    assert run.status == 7 and f"cannot write the debug log {path}" in warning


def test_nothing_is_logged_by_default(tmp_path):
    run = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), env=toys.env(RANKWATCH_DEBUG_LOG=""))
    assert_healthy(run)
    assert run.err.splitlines() == run.headlines
