"""A plugin's plan and place, from the rank to the snapshot; and its explanation, from the hook to the reports."""

import json
import os
from dataclasses import asdict, replace

import pytest
import toys
from watched import KILL, environment, rankwatch, watch

from rankwatch import Bookmark, Call, Explanation, RankState, Snapshot, Verdict, hookimpl
from rankwatch.diagnose.engine import judge
from rankwatch.diagnose.wait_graph import idle_for
from rankwatch.journal import layout, questions
from rankwatch.journal.reader import JournalReader
from rankwatch.plugins import IN_RANKS, TOOLS, Plugins
from rankwatch.record import Recorder
from rankwatch.report import terminal
from rankwatch.report.html import page
from rankwatch.watch.cluster.dump_codec import DumpContent, DumpDecoder, DumpEncoder

EXPLAINER = """
@hookimpl
def rankwatch_explain(verdict, snapshot):
    mark = snapshot.ranks[verdict.culprits[0]].bookmark
    chore = mark.plan.split()[mark.place[0]]
    table = (("", "chore"), ("now", chore))
    return Explanation(mark.topic, f"in {chore}", table=table, blamed=((1, 1),), facts={"a": 1})
"""
MARKS = """
from rankwatch.record.attach import recorder
recorder.follow("chores", "loading saving", range(3))
recorder.mark(1)
"""


@pytest.fixture
def recorder(tmp_path, each_recorder):
    recorder = Recorder(str(tmp_path), Plugins(IN_RANKS, pytest.fail))
    recorder.monitor.start = lambda: None
    recorder.follow("early", "before any world")
    recorder.mark(1)
    recorder.join("test", 1, 3)
    return recorder


@pytest.fixture
def reader(tmp_path, recorder):
    return JournalReader(tmp_path, os.path.basename(recorder.files.stem))


def read(reader, world=0):
    reader.read()
    return (mark := reader.bookmark(world)) and (mark.plan, mark.ranks, mark.place[:3])


def test_reader_sees_each_move_beside_the_calls_and_a_plan_is_noted_once(recorder, reader):
    group = recorder.declare("default", range(3))
    assert read(reader) is None
    for turn in range(4):
        recorder.follow("topic", f"plan {turn % 2}", [0, 1])
        recorder.mark(turn, -1)
        recorder.finish(recorder.begin(group, "gloo", Call("barrier")))
        assert read(reader) == (f"plan {turn % 2}", (0, 1), (turn, -1, 0))
    assert len(reader.notes.plans) == 2 and len(reader.ring.tasks) == 4 and not reader.damage
    recorder.follow("topic", None)
    recorder.mark(5)
    assert read(reader) is None


def test_bookmark_belongs_to_its_world_and_ends_with_the_recording(recorder, reader):
    recorder.follow("topic", "plan")
    recorder.mark(1)
    recorder.leave()
    recorder.join("again", 1, 3)
    assert read(reader, 0) and not read(reader, 1)
    recorder.guard.give_up()
    assert not read(reader, 0)


def test_plans_past_the_limit_are_not_followed_and_the_recording_goes_on(recorder, reader):
    for digit in "012":
        recorder.follow("topic", digit * (layout.PLANS_LIMIT * 2 // 5))
        recorder.mark(1)
        assert bool(read(reader)) == (digit != "2")
    assert recorder.guard.enabled and recorder.files.notes.size < layout.PLANS_LIMIT


def test_torn_bookmark_is_none(recorder, reader):
    recorder.follow("topic", "plan")
    recorder.mark(1)
    with open(f"{recorder.files.stem}.ring", "r+b") as ring:
        os.pwrite(ring.fileno(), b"\xff", layout.BOOKMARK_AT + 14)
    assert read(reader) is None and not reader.damage


def test_bookmarks_travel_between_watchers_and_a_move_is_progress():
    mark = Bookmark("topic", "plan", (1, 5, 9), (3, -1), 7.0)
    sent = DumpEncoder().encode(DumpContent([RankState(1, bookmark=mark), RankState(2)]))
    first, second = DumpDecoder().decode(sent, 2.0).states
    assert (first.bookmark, second.bookmark) == (replace(mark, moved_at=9.0), None)
    assert [idle_for(Snapshot(3, {}, now=10.0), state) for state in (first, second)] == [1.0, 10.0]


def test_explanation_is_in_every_report_and_outlives_its_plugin(tmp_path):
    env = toys.env(toys.install_plugin(tmp_path / "plugin", TOOLS, EXPLAINER))
    run = watch(tmp_path, toys.job(tmp_path, MARKS + toys.HANGS), *KILL, env=env)
    assert run.verdict["summary"].endswith(" (in saving)") and run.verdict["chores"] == {"a": 1}
    assert "now ! saving" in run.err and "! saving</td>" in (run.folder / "report.html").read_text()
    for plugins in (env, {}):
        assert json.loads(rankwatch("analyze", run.folder, "--json", env=environment(**plugins)).stdout) == run.verdict


@pytest.mark.parametrize("fields", [{"facts": {"a": object()}}, {"table": ((1,),)}, {"marked": (1,)}])
def test_explanation_that_cannot_be_shown_costs_only_itself(fields):
    warnings = []
    plugins = Plugins(TOOLS, warnings.append)
    for hook, function in (
        ("rankwatch_diagnose", lambda self: Verdict("odd", "a fault")),
        ("rankwatch_explain", lambda self: Explanation("topic", **fields)),
    ):
        plugins.register(type("Plugin", (), {"RANKWATCH_API": 1, hook: hookimpl(function)})(), hook)
    assert judge(Snapshot(1, {}), plugins).summary == "a fault" and len(warnings) == 1


def test_explanations_text_stays_text_and_reaches_a_rank_that_asks():
    text = "<script>\x1b[2J"
    one = Explanation(text, text, (text,), ((text, text), (text, text)), ((1, 1),), facts={text: [1]})
    verdict = Verdict("odd", "a fault", explanations=(one,))
    shown = (terminal.render(verdict), page.render(verdict, Snapshot(1, {})))
    assert all("\x1b" not in report and "\\x1b[2J" in report for report in shown) and "<script>" not in shown[1]
    assert questions._verdict(json.loads(json.dumps(asdict(verdict)))) == verdict
