"""What the pipeline jobs of both frameworks, and their tests, share."""

import functools
import html
import json
import os
import shutil
from pathlib import Path

from watched import rankwatch

from rankwatch import RankState, Snapshot
from rankwatch.journal.reader import JournalReader
from rankwatch.record import attach
from rankwatch_pipeline.explain.positions import position


def tell(**fields):
    os.write(1, f"@{json.dumps(fields)}\n".encode())


@functools.cache
def _own_reader():
    stem = Path(attach.recorder.files.stem)
    return JournalReader(stem.parent, stem.name)


def own_position(rank):
    """As a watcher reads it from this rank's journal."""
    _own_reader().read()
    at = position(Snapshot(rank + 1, {rank: RankState(rank, bookmark=_own_reader().bookmark(0))}), rank)
    return [at.state, at.kind, at.stage, at.microbatch, None if at.step is None else at.cells[at.step]]


def assert_explained(folder, said, **expected):
    """In verdict.json, the terminal and the page; and the same from a copy of the folder."""
    verdict = json.loads((folder / "verdict.json").read_text())
    facts, (explanation,) = verdict["pipeline"], verdict["explanations"]
    assert {name: facts[name] for name in expected} == expected
    page = html.unescape((folder / "report.html").read_text())
    assert all(line in page for line in explanation["lines"])
    if facts["microbatch"] is not None:
        for text in (verdict["summary"], said, page):
            assert facts["schedule"] in text and f"{facts['action']}: stage {facts['stage']}, " in text
            assert f"of microbatch {facts['microbatch']}" in text
    if facts["step"] is not None and verdict["culprits"]:
        cell = next(explanation["table"][row][column] for row, column in explanation["blamed"])
        assert facts["action"] in cell and f"! {cell}" in said and f"! {cell}" in page
    copy = shutil.copytree(folder, folder.with_name("elsewhere"))
    assert json.loads(rankwatch("analyze", copy, "--json").stdout) == verdict
    return facts
