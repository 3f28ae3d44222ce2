"""Checks of what a verdict says about a pipeline."""

import html
import json
import shutil

from watched import analyze


def assert_run_explained(run, **expected):
    """Of a real run or a stored one."""
    if run.is_real:
        return assert_explained(run.folder, run.err, **expected)
    return _assert_shown(run.verdict, run.err, run.page, expected)


def assert_explained(folder, said, **expected):
    """In verdict.json, the terminal and the page; and the same from a copy of the folder."""
    verdict = json.loads((folder / "verdict.json").read_text())
    copy = shutil.copytree(folder, folder.with_name("elsewhere"))
    assert json.loads(analyze(copy, "--json")) == verdict
    return _assert_shown(verdict, said, (folder / "report.html").read_text(), expected)


def _assert_shown(verdict, said, page, expected):
    facts, (explanation,) = verdict["pipeline"], verdict["explanations"]
    assert {name: facts[name] for name in expected} == expected
    page = html.unescape(page)
    assert all(line in page for line in explanation["lines"])
    if facts["microbatch"] is not None:
        for text in (verdict["summary"], said, page):
            assert facts["schedule"] in text and f"{facts['action']}: stage {facts['stage']}, " in text
            assert f"of microbatch {facts['microbatch']}" in text
    if facts["step"] is not None and verdict["culprits"]:
        cell = next(explanation["table"][row][column] for row, column in explanation["blamed"])
        assert facts["action"] in cell and f"! {cell}" in said and f"! {cell}" in page
    return facts
