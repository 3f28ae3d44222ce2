"""An unmodified job is watched however it is started."""

import shlex
import subprocess
import sys
from pathlib import Path

from watched import KILL, LIMIT, assert_fault, assert_healthy, environment, torchrun, watch

JOBS = Path(__file__).parent / "jobs"


def test_multiprocessing_spawn(tmp_path):
    assert_fault(watch(tmp_path, [sys.executable, JOBS / "spawned.py"], *KILL), "skipped", [2])


def test_shell_script_that_starts_plain_pythons(tmp_path):
    script = f"for rank in 0 1 2; do {shlex.join([sys.executable, str(JOBS / 'spawned.py')])} $rank & done; wait"
    assert_fault(watch(tmp_path, ["sh", "-c", script], *KILL), "skipped", [2])


def test_hugging_face_trainer_gives_the_same_bits_with_and_without(tmp_path):
    command, plain = torchrun(2, JOBS / "trainer.py"), tmp_path / "plain"
    plain.mkdir()
    subprocess.run(command, cwd=plain, env=environment(), timeout=LIMIT, check=True)
    assert_healthy(watch(tmp_path, command, *KILL))
    for name in ("result-0", "result-1"):
        assert (tmp_path / name).read_text() == (plain / name).read_text()
    assert len(set((plain / "result-0").read_text().split())) == 8
