"""The run folder discloses nothing that its reports do not show, and replaces no file of the user's."""

import ast
import json
import os
import shutil
import stat
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

import pytest
import toys
from nodes import Nodes
from watched import KILL, RANKWATCH, SUPPORT, assert_fault, rankwatch, watch

from rankwatch import Frame
from rankwatch.diagnose import outline, source
from rankwatch.redaction import mask
from rankwatch.watch.storage.permissions import make_folders

HAS_SECRETS = (
    'API_KEY = "hidden-in-source"  # hidden-in-comment\n'
    + "\n" * 9
    + """
try:
    raise ValueError("hidden" + "-in-caught-message")
except ValueError:
    toy.collective("barrier")
"""
    + "\n" * 9
    + """
try:
    if toy.rank == 1:
        raise OSError(f"{os.environ['HF_TOKEN']} at https://me:hidden-in-url@store/x?sig=hidden-in-query")
except OSError:
    toy.collective("barrier")  # !
toy.collective("all_reduce")
"""
)


def contents(data):
    """Also of each watcher's message that it holds."""
    packed = (zlib.decompressobj().decompress(part) for part in data.split(b"RWX\x01")[1:] if part.startswith(b"x"))
    return data + b"".join(map(contents, packed))


def stored(folder):
    return b"".join(contents(path.read_bytes()) for path in folder.rglob("*") if path.is_file())


def test_folder_is_private_and_keeps_only_what_the_report_shows(tmp_path):
    run = watch(tmp_path, toys.job(tmp_path, HAS_SECRETS), *KILL, env=toys.env(HF_TOKEN="hidden-in-environment"))
    assert_fault(run, "skipped", [1])
    assert "OSError: REDACTED at https://REDACTED@store/x?sig=REDACTED" in run.err
    assert b"hidden" not in stored(run.folder)
    assert not any(path.stat().st_mode & 0o077 for path in (run.folder, *run.folder.iterdir()))
    rankwatch("analyze", run.folder, "--html", tmp_path / "again.html")
    assert (tmp_path / "again.html").read_text() == (run.folder / "report.html").read_text()


def test_evidence_of_several_nodes_keeps_only_what_the_report_shows(tmp_path):
    toys.job(tmp_path, HAS_SECRETS)
    with Nodes(tmp_path) as nodes:
        for ranks in ("0 2", "1 3"):
            env = toys.env(RANKS_HERE=ranks, MASTER_PORT="1", HF_TOKEN="hidden-in-environment")
            nodes.start([sys.executable, SUPPORT / "launcher.py", 4, "job.py"], *KILL, env=env)
        assert nodes.wait() == [3, 3]
        nodes.assert_verdict("skipped", [1])
    assert "OSError: REDACTED" in json.dumps(nodes.verdict)
    assert b"hidden" not in stored(nodes.folder)


def test_folder_is_open_to_the_group_that_its_parent_is_set_up_for(tmp_path):
    tmp_path.chmod(0o775 | stat.S_ISGID)
    before = os.umask(0o002)
    try:
        make_folders(tmp_path / "run" / "attempts", tmp_path / "run")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o770}


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, True) for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "WANDB_API_KEY", "db_pass")),
        *((name, False) for name in ("TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PWD", "PATH", "AUTHOR", "KEYMAP")),
    ],
)
def test_value_is_masked_if_its_variable_looks_secret(monkeypatch, name, is_secret):
    monkeypatch.setenv(name, "0123456789")
    assert mask("with 0123456789.") == ("with REDACTED." if is_secret else "with 0123456789.")


@pytest.mark.parametrize("module", ["dataclasses", "traceback", "shlex"])
def test_outline_tells_the_rules_what_the_file_does(module):
    text = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()
    lines = text.split("\n")
    kept = range(5, len(lines), 37)
    short = outline.of(text, kept)
    assert all(short.split("\n")[number - 1] == lines[number - 1] for number in kept)
    for frame in (Frame("file", line) for line in range(1, len(lines), 23)):
        for read in (source.guards, source.escapes):
            assert read({"file": short}, frame) == read({"file": text}, frame)
    constants = {node.value for node in ast.walk(ast.parse(outline.of(text, ()))) if isinstance(node, ast.Constant)}
    assert {value.strip() if isinstance(value, str) else value for value in constants} <= {0, "", b"", True, None, ...}


@pytest.mark.parametrize("line", ['a = "x""y"', "a = 1.5.is_integer()", "match a:\n    case 1+2j: pass"])
def test_outline_of_odd_source_keeps_its_conditions(line):
    text = f"{line}\nif rank:\n    call()\n"
    assert len(source.guards({"file": outline.of(text, ())}, Frame("file", text.count("\n")))) == 1


@pytest.mark.parametrize(
    "text", ["with url: /v1/x?token=hidden", "postgres://bob:hid/den+@db", "s3://a/b?x=1&jwt=hidden"]
)
def test_credentials_in_a_url_are_masked(text):
    assert "hid" not in mask(text)


def test_users_own_files_are_never_replaced(tmp_path):
    """One is there before, and the job writes the others."""
    names = ("report.txt", "report.html", "run.json", "verdict.json", "report-1.txt", "extra.csv")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("mine")
    report = "@hookimpl\ndef rankwatch_report(verdict): return Report('extra.csv', str(verdict.final))"
    plugin = toys.install_plugin(tmp_path / "plugin", "rankwatch.tools", report)
    body = f"for name in {names}:\n    open('run/' + name, 'w').write('mine')\n{toys.HANGS}"
    run = watch(tmp_path, toys.job(tmp_path, body), *KILL, env=toys.env(plugin))
    assert {(run.folder / name).read_text() for name in names} == {"mine"}
    assert f"Details: {run.folder}/rankwatch-report.html" in run.err
    assert rankwatch("analyze", run.folder, "--json").stdout == (run.folder / "rankwatch-verdict.json").read_text()
    assert {path.name: path.read_text() for path in run.folder.glob("*extra*")} == {
        "extra.csv": "mine",
        "extra-1.csv": "True",
        "rankwatch-extra.csv": "True",
    }


def test_reports_of_a_run_of_format_1_are_replaced_by_the_next_in_its_folder(tmp_path):
    """Such a run has no copies of them beside its evidence."""
    shutil.unpack_archive(Path(__file__).parent / "samples" / "format-1-skipped.tar.xz", tmp_path, filter="data")
    for name in ("hosts.txt", "hosts-1.txt"):
        (tmp_path / "run" / name).write_text("skipped")
    report = "@hookimpl\ndef rankwatch_report(verdict): return Report('hosts.txt', verdict.cause)"
    plugin = toys.install_plugin(tmp_path / "plugin", "rankwatch.tools", report)
    run = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), env=toys.env(plugin))
    hosts = {path.name: path.read_text() for path in run.folder.glob("*hosts*")}
    assert hosts == {"hosts.txt": "none", "hosts-1.txt": "skipped", "hosts-2.txt": "none"}
    assert "no fault" in (run.folder / "report.txt").read_text() and not run.warnings


def test_jobs_that_start_in_one_second_get_folders_of_their_own(tmp_path):
    frozen = "import time, rankwatch.cli.main as m; time.strftime = lambda _: 'now'; m.main()"
    jobs = [subprocess.Popen([sys.executable, "-c", frozen, "run", "--", "true"], cwd=tmp_path) for _ in range(3)]
    assert [job.wait(60) for job in jobs] == [0] * 3
    subprocess.run([*RANKWATCH, "run", "--", "no-such-command"], cwd=tmp_path, check=False, timeout=60)
    assert sorted(path.name for path in (tmp_path / "rankwatch-runs").iterdir()) == ["now", "now-2", "now-3"]


def test_journals_are_kept_when_the_folder_cannot_take_them(tmp_path):
    (tmp_path / "run").touch()
    run = watch(tmp_path, toys.job(tmp_path, toys.HANGS), *KILL, env=toys.env())
    (line,) = (line for line in run.headlines if "the journals are kept" in line)
    verdict = json.loads(rankwatch("analyze", line.rpartition(" ")[2], "--json").stdout)
    assert (verdict["cause"], verdict["culprits"]) == ("skipped", [1])
