"""The documented install commands, into an environment that has torch and has never seen the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from watched import KILL, torchrun, watch

ROOT = Path(__file__).parents[2]
NAMES = ("rankwatch", "rankwatch-torch")
_OURS = re.compile(r"_*(editable\w*)?(rankwatch|click|msgspec|pluggy|psutil|py_spy|pip\b)")


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, timeout=600, **options)


def wheels(source):
    packages = [source / "packages" / name for name in NAMES]
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", source.parent / "dist", *packages)
    return sorted((source.parent / "dist").iterdir())


def git_urls(source):
    call("git", "init", "--quiet", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--quiet", "--no-gpg-sign", "-m.", cwd=source)
    return [f"git+{source.as_uri()}#subdirectory=packages/{name}" for name in NAMES]


@pytest.mark.parametrize("origin", [wheels, pytest.param(git_urls, marks=pytest.mark.slow)])
def test_installed_copy_runs_the_example(tmp_path, origin):
    venv, source = tmp_path / "venv", tmp_path / "source"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():  # all but rankwatch and what it must bring along
        if not _OURS.match(entry.name):
            (site / entry.name).symlink_to(entry)
    shutil.copytree(ROOT / "packages", source / "packages", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "VERSION", source)
    python = venv / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *origin(source))
    shutil.rmtree(source)

    job = shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    run = watch(tmp_path, torchrun(3, job, python=python), *KILL, watcher=[venv / "bin" / "rankwatch"])
    assert (run.status, run.verdict["cause"], run.verdict["culprits"], run.warnings) == (3, "skipped", [1], [])
    assert "if loss.isfinite():" in [line.strip() for line in run.lines]
    assert not (site / "rankwatch").is_symlink()
