"""A third party's adapter gets all that rankwatch's own do. It is the one in examples/adapter."""

import ast
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from watched import KILL, assert_fault, tasks_of, watch

from rankwatch import Adapter, Call, State, Versions, adapter, hookimpl, installing
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import Recorder

EXAMPLE = Path(__file__).parents[2] / "examples" / "adapter"
RANGE, ONLY_3 = Versions((2, 8), (2, 16)), Versions((3,), (3,), tries_newer=False)


def install(site, origin):
    """The example's metadata, as pip leaves it."""
    info = site / "rankwatch_filecomm-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rankwatch-filecomm\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[rankwatch]\nfilecomm = rankwatch_filecomm\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))


@pytest.fixture
def env(tmp_path):
    """The framework is installed. The adapter is in a checkout, where nothing but its declaration shows what it is."""
    site = tmp_path / "site-packages"
    install(site, {"url": EXAMPLE.as_uri(), "dir_info": {"editable": True}})
    shutil.copytree(EXAMPLE / "filecomm", site / "filecomm")
    shutil.copy(EXAMPLE / "job.py", tmp_path)
    (tmp_path / "checkout").mkdir()
    shutil.copy(EXAMPLE / "rankwatch_filecomm.py", tmp_path / "checkout")
    return {"PYTHONPATH": f"{site}:{tmp_path / 'checkout'}"}


def test_verdict_names_the_users_lines_and_no_stack_shows_the_adapter(tmp_path, env):
    run = watch(tmp_path, [sys.executable, "job.py"], *KILL, env=env)
    assert_fault(run, "skipped", [1])
    assert {Path(site["file"]).name for site in run.verdict["sites"]} == {"job.py"}
    files = {Path(frame.file).name for task in tasks_of(run, rank=1) for frame in task.stack}
    assert {"job.py", "world.py"} <= files and "rankwatch_filecomm.py" not in files


def test_stack_that_the_watcher_reads_does_not_show_the_adapter_either(tmp_path, env):
    crash = "filecomm.middleware.insert(0, lambda *_: faulthandler._sigsegv())"
    (tmp_path / "job.py").write_text(
        f"import faulthandler, filecomm\nworld = filecomm.World('.', 0, 1)\n{crash}\nworld.barrier()"
    )
    run = watch(tmp_path, [sys.executable, "job.py"], env=env)
    evidence = (run.folder / "attempts" / "1" / "evidence.json").read_text()
    assert run.verdict["cause"] == "died" and "world.py" in evidence and "rankwatch_filecomm.py" not in evidence


def test_python_that_lacks_it_is_told_how_to_install_it(tmp_path, env):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    python = tmp_path / "other" / "bin" / "python"
    run = watch(tmp_path, [python, "-c", "import filecomm"], env=env)
    (hint,) = (line for line in run.err.splitlines() if "Install it with" in line)
    assert f"{python} imports filecomm and lacks rankwatch-filecomm. Install it with: {python} -m pip install /" in hint
    assert hint.endswith(f"/packages/rankwatch {EXAMPLE}") and run.status == 0


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, "rankwatch-filecomm"),
        (
            {"url": "file:///wheels/rankwatch_filecomm-1.0.whl", "archive_info": {}},
            "/wheels/rankwatch_filecomm-1.0.whl",
        ),
        (
            {"url": "https://example.invalid/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}, "subdirectory": "a"},
            "'git+https://example.invalid/x@abc#subdirectory=a'",
        ),
    ],
)
def test_install_command_names_the_place_that_the_adapter_came_from(tmp_path, monkeypatch, origin, source):
    install(tmp_path, origin)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(adapter.registered, "files", Adapter("files", "filecomm", distribution="rankwatch-filecomm"))
    assert installing.install_command("files", "python").endswith(f" {source}")


def test_example_imports_public_names_only():
    imports = ast.walk(ast.parse((EXAMPLE / "rankwatch_filecomm.py").read_text()))
    used = {(node.module, one.name) for node in imports if isinstance(node, ast.ImportFrom) for one in node.names}
    assert used and all(name in importlib.import_module(module).__all__ for module, name in used)


@pytest.mark.parametrize(
    ("versions", "version", "is_recorded", "warning"),
    [
        (RANGE, "2.8.0a0+nv25", True, ""),
        (RANGE, "2.16.1", True, ""),
        (RANGE, "2.7.1", False, "too old (rankwatch supports x 2.8 to 2.16); the job runs unwatched"),
        (RANGE, "3.0", True, "too new (rankwatch supports x 2.8 to 2.16); it is watched as 2.16 would be"),
        (ONLY_3, "3.9.1", True, ""),
        (ONLY_3, "4.0", False, "too new (rankwatch supports x 3); the job runs unwatched"),
        (ONLY_3, "0.0.0", True, ""),
        (ONLY_3, "unknown", True, ""),
        (None, "1.0", True, ""),
    ],
)
def test_release_outside_the_declared_ones_gets_one_warning(monkeypatch, versions, version, is_recorded, warning):
    monkeypatch.setitem(sys.modules, "x", SimpleNamespace(__version__=version))
    warnings = []
    assert Adapter("x", "x.distributed", versions=versions).check_version(warnings.append) is is_recorded
    assert warnings == ([f"x {version} is {warning}"] if warning else [])


@pytest.mark.parametrize("packages", ["mine", ("mine.record",), ("",)])
def test_packages_must_be_top_level_names(packages):
    with pytest.raises(ValueError, match="top-level"):
        Adapter("x", "x", packages)


def test_recorder_has_at_most_twenty_public_methods():
    assert len([name for name in vars(Recorder) if not name.startswith("_")]) <= 20


def test_recorder_without_a_watcher_tells_plugins_and_makes_no_file_or_thread(tmp_path, monkeypatch):
    class Observer:
        RANKWATCH_API = 1

        @hookimpl
        def rankwatch_task_finished(self, task):
            told.append((task.op, task.seq, task.group.name, task.state))

    monkeypatch.chdir(tmp_path)
    told, plugins = [], Plugins(IN_RANKS, pytest.fail)
    plugins.register(Observer(), "observer")
    recorder = Recorder(None, plugins)
    group = recorder.groups.enter("job", 0, 2)
    for _ in range(2):
        recorder.finish(recorder.begin(group, "gloo", Call("barrier")))
    recorder.leave()
    assert told == [("barrier", seq, "default", State.FINISHED) for seq in (1, 2)]
    assert (recorder.files, recorder.monitor.native_id, list(tmp_path.iterdir())) == (None, 0, [])
