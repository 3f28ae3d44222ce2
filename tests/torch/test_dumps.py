"""Dumps that the installed PyTorch really writes."""

import json
from pathlib import Path

import pytest
import torch
from watched import forked, rankwatch, unwatched

JOB = Path(__file__).parent / "jobs" / "dumped.py"


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its gloo ignores the timeout that this job gives one call")
def test_real_dumps_of_wrapped_buffers_give_the_verdict_in_both_forms(tmp_path):
    assert unwatched(tmp_path, forked(3, JOB), env={"TORCH_FR_BUFFER_SIZE": "16"}).status == 0
    verdicts = {
        name: json.loads(rankwatch("analyze", tmp_path / name, "--json").stdout)
        for name in ("healthy-pickle", "healthy-json", "hung-pickle", "hung-json")
    }
    found = [(verdict["cause"], verdict["culprits"]) for verdict in verdicts.values()]
    assert found == [("none", [])] * 2 + [("stalled", [1])] * 2
    hung = verdicts["hung-pickle"]
    lines = [JOB.read_text().splitlines()[site["line"] - 1] for site in hung["sites"] if site["file"] == str(JOB)]
    assert any(line.endswith("# !") for line in lines) and "dist.barrier()" in str(hung["details"])
