"""Building the compiled recorder: once, safely, and never in a job's way."""

import json
import os
import subprocess
import sys

import hasty
import pytest
import toys
from watched import RANKWATCH, assert_healthy, rankwatch, watch

from rankwatch.watch import recorder_build

SAYS_WHICH = toys.HEALTHY + "print('compiled' if 'rankwatch_writer' in open('/proc/self/maps').read() else 'python')\n"
SWITCHES = f"""{SAYS_WHICH}
from rankwatch.record import attach
while not os.path.exists("over"):
    time.sleep(0.02)
    toy.collective("all_reduce")
    if type(attach.recorder.journal.writer).__module__ == "rankwatch_writer":
        open(f"switched-{{toy.rank}}", "w").close()
    if toy.rank == 0 and os.path.exists("switched-0") and os.path.exists("switched-1"):
        open("over", "w").close()
    toy.collective("barrier")
"""
EAGER = hasty.command(build_period=0, before="import rankwatch.watch.recorder_build as m; m.LEAST_MEMORY = 0")


@pytest.fixture
def cache(tmp_path, monkeypatch, built):
    """An empty one, with no framework's module in the way."""
    (tmp_path / "torch.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RANKWATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RANKWATCH_RECORDER")
    return tmp_path / "cache"


def compiler(tmp_path, monkeypatch, script):
    (tmp_path / "cxx").write_text(f"#!/bin/sh\necho >> {tmp_path}/compiles\n{script}\n")
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    return tmp_path / "compiles"


def recorder():
    (found,) = json.loads(rankwatch("plugins", "--json").stdout)["recorders"]
    assert f"{found['in_use']} ({found['why']})" in rankwatch("plugins").stdout
    return found["in_use"], found["why"]


def served(tmp_path):
    run = watch(tmp_path, toys.job(tmp_path, SAYS_WHICH, 1), env=toys.env())
    assert_healthy(run)
    return run.out.split()[-1]


def test_many_builders_compile_once_and_a_damaged_build_is_never_loaded(tmp_path, monkeypatch, cache):
    compiles = compiler(tmp_path, monkeypatch, 'exec c++ "$@"')
    assert recorder() == ("python", "it is not built yet; run `rankwatch build`") and served(tmp_path) == "python"
    builders = [subprocess.Popen([*RANKWATCH, "build"], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    said = sorted(builder.communicate(timeout=120)[0].split(" built")[0] for builder in builders)
    assert said == ["rankwatch_writer is now", *["rankwatch_writer was already"] * 2]
    assert compiles.read_text() == "\n" and recorder()[0] == served(tmp_path) == "compiled"

    monkeypatch.setenv("RANKWATCH_RECORDER", "python")
    assert recorder() == ("python", "RANKWATCH_RECORDER is python") and served(tmp_path) == "python"
    monkeypatch.delenv("RANKWATCH_RECORDER")
    (library,) = cache.glob("*.so")
    os.truncate(library, 5000)
    assert "is damaged" in recorder()[1] and served(tmp_path) == "python"


def test_another_process_such_as_a_debugger_finds_the_loaded_library_by_its_name(tmp_path, built):
    body = f"""{toys.HEALTHY}
import subprocess
from rankwatch.record.compiled import CORE, cache
seen = subprocess.run(["cat", cache.load(CORE).__file__], capture_output=True, timeout=20).stdout
print(seen == cache.read(CORE))
"""
    run = watch(tmp_path, toys.job(tmp_path, body, 1), env=toys.env(RANKWATCH_RECORDER="compiled"))
    assert_healthy(run)
    assert run.out.split()[-1] == "True"


def test_watcher_builds_it_and_the_running_job_switches_to_it(tmp_path, cache):
    run = watch(tmp_path, toys.job(tmp_path, SWITCHES, 2), env=toys.env(tmp_path), watcher=EAGER)
    assert_healthy(run)
    assert run.out.count("python") == 2 and served(tmp_path) == "compiled"


def test_job_never_waits_for_the_compiler_and_leaves_none_behind(tmp_path, monkeypatch, cache):
    compiles = compiler(tmp_path, monkeypatch, "sleep 600")
    body = f"while not os.path.exists({str(compiles)!r}): time.sleep(0.05)"
    assert_healthy(watch(tmp_path, toys.job(tmp_path, body, 2), env=toys.env(tmp_path), watcher=EAGER))
    assert not list(cache.glob("*.so")) and not list((tmp_path / "tmp").iterdir())


def test_watcher_builds_nothing_where_memory_is_short(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "memory"):
        folder.mkdir(exist_ok=True)
        for name, size in (("max", 5), ("limit_in_bytes", 5), ("current", 3), ("usage_in_bytes", 3)):
            (folder / f"memory.{name}").write_text(f"{size << 30}\n")
    (tmp_path / "one.build").write_text(f"rankwatch_writer\n{sys.executable}")
    monkeypatch.setattr(recorder_build.Builder, "_start", lambda *_: pytest.fail("it started the compiler"))
    recorder_build.Builder(tmp_path, 0, cgroups=tmp_path).tick()


@pytest.mark.parametrize(
    ("script", "words", "logged"),
    [
        ("echo 'no such flag' >&2; exit 4", "the compiler ended with status 4", "no such flag"),
        ('while [ "$1" != -o ]; do shift; done; echo junk > "$2"', "its trial ended with status 1", "cannot load"),
    ],
)
def test_build_that_fails_says_why_and_the_watcher_does_not_repeat_it(
    tmp_path, monkeypatch, cache, script, words, logged
):
    compiles = compiler(tmp_path, monkeypatch, script)
    result = rankwatch("build")
    (log,) = cache.glob("*.log")
    assert result.returncode == 1 and words in result.stderr and logged in log.read_text()
    assert recorder() == ("python", f"building it failed; see {log}") and not list(cache.glob("*.so"))
    subprocess.run(
        [sys.executable, "-m", "rankwatch.record.compiled.build", "rankwatch_writer"], check=True, timeout=60
    )
    assert compiles.read_text() == "\n"


def test_without_a_compiler_or_a_cache_the_python_recorder_serves(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "there is no no-such-compiler; install g++" in recorder()[1] and "install g++" in rankwatch("build").stderr
    cache.touch()
    assert "cannot read it" in recorder()[1] and served(tmp_path) == "python"


@pytest.mark.parametrize(
    ("choice", "words"), [("compiled", "it is not built yet"), ("fast", "not auto, compiled or python")]
)
def test_choice_that_cannot_be_met_gets_one_warning(tmp_path, cache, choice, words):
    run = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), env=toys.env(RANKWATCH_RECORDER=choice))
    (warning,) = run.warnings
    assert words in warning and (run.status, run.verdict["cause"]) == (0, "none")
