"""From bookmarks to an explanation, with no job."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rankwatch import Bookmark, CommTask, Ending, Frame, RankState, Snapshot, State, Verdict, tools
from rankwatch_pipeline import kinds
from rankwatch_pipeline.explain.plugin import rankwatch_explain
from rankwatch_pipeline.plan import PHASES, Plan

ROWS = ("0F0,0F1,0B0,0B1", "1F0,(1F1;1B0)OVERLAP_F_B,1B1")
SAMPLES = sorted((Path(__file__).parents[1] / "core" / "samples").glob("*-pipeline*.tar.xz"))


def at(rank, phase, action=None, *, step=-1, iteration=1, raised=False, ranks=(0, 1), rows=ROWS, **settings):
    row = ranks.index(rank)
    plan = replace(Plan("Mine", len(ranks), 2, row, rows[row]), **settings)
    stage, kind, microbatch = kinds.parse(action) if action else (-1, -1, -1)
    place = (iteration, PHASES.index(phase), step, kind, stage, microbatch, raised)
    return RankState(rank, bookmark=Bookmark("pipeline", plan.text(), ranks, place, 5.0))


def explain(*states, culprits=(1,), waiting=()):
    verdict = Verdict("stalled", "a fault", culprits=culprits, waiting=waiting)
    return rankwatch_explain(verdict, Snapshot(len(states), {state.rank: state for state in states}))


def cells(explanation, marks):
    return [explanation.table[row][column] for row, column in marks]


def test_culprit_and_victim_are_marked_at_their_steps():
    found = explain(at(0, "waiting", "0B1"), at(1, "running", "1B1"))
    assert found.brief == "Mine step 2, 1B1: stage 1, backward of microbatch 1"
    assert (cells(found, found.blamed), cells(found, found.marked)) == (["1B1"], ["0B1"])
    assert [one["step"] for one in found.facts["positions"]] == [3, 2]


def test_rank_between_the_parts_of_an_overlap_waits_for_the_second():
    facts = explain(at(0, "running", "0F1"), at(1, "after", "1F1", step=1)).facts
    assert (facts["state"], facts["action"], facts["step"]) == ("waiting", "1B0", 1)


def test_rank_at_its_last_send_has_only_its_sends_to_wait_for():
    rows = ("0F0,0SEND_F0,0RECV_B0,0B0", "1RECV_F0,1F0,1B0,1SEND_B0")
    found = explain(at(0, "running", "0SEND_F0", step=1, rows=rows), at(1, "running", "1SEND_B0", step=3, rows=rows))
    assert [one["state"] for one in found.facts["positions"]] == ["running", "after"]


@pytest.mark.parametrize(
    ("culprit", "state"),
    [
        (RankState(1), "not begun"),
        (at(1, "finished"), "finished"),
        (replace(at(1, "running", "1F0"), complete=False), "unseen"),
        (at(1, "running", "1F0", format=2), "unseen"),
        (RankState(1, bookmark=Bookmark("pipeline", "[[[", (0, 1))), "unseen"),
        (RankState(1, bookmark=Bookmark("another plugin's", "")), "elsewhere"),
    ],
)
def test_culprit_with_no_place_gets_none_and_the_others_keep_theirs(culprit, state):
    found = explain(at(0, "waiting", "0B0"), culprit)
    assert (found.facts["state"], found.facts["microbatch"]) == (state, None)
    assert (cells(found, found.blamed), cells(found, found.marked)) == ([state], ["0B0"])


def test_culprit_outside_the_pipeline_leaves_the_summary_alone():
    found = explain(at(0, "running", "0B0"), at(1, "finished"), RankState(2), culprits=(2,), waiting=(0,))
    assert (found.brief, found.blamed, found.facts["rank"]) == ("", (), 0)


def test_fault_while_no_rank_is_in_a_schedule_gets_no_explanation():
    assert explain(RankState(0), RankState(1)) is None
    assert explain(at(0, "finished"), at(1, "finished")) is None
    caught = at(1, "running", "1F0", raised=True)
    assert explain(at(0, "finished"), caught).facts["raised"]
    went_on = replace(caught, tasks=(CommTask(1, "barrier", state=State.FINISHED, issued_at=6.0),))
    assert explain(at(0, "finished"), went_on) is None
    raised_again = Ending(7.0, 1, stack=(Frame("/torch/distributed/pipelining/schedules.py", 1),))
    assert explain(at(0, "finished"), replace(went_on, ending=raised_again)).facts["raised"]


def test_settings_are_compared_only_within_one_iteration():
    evaluating = at(0, "finished", has_backward=False)
    (line,) = explain(evaluating, at(1, "after", "1B0")).facts["disagreements"]
    assert "eval(): no on rank 0; yes on rank 1" in line
    assert not explain(evaluating, at(1, "waiting", "1F0", iteration=2)).facts["disagreements"]


def test_plan_is_checked_where_the_framework_runs_it_as_it_stands():
    rows = ("0F0,0B0,0F1,0B1", "1F0,1F1,1B0,1B1")
    for is_program, codes in ((True, ["cycle", "cycle"]), (False, [])):
        states = (
            at(rank, "waiting", name, rows=rows, is_program=is_program) for rank, name in enumerate(("0B0", "1F1"))
        )
        assert [error["code"] for error in explain(*states).facts["errors"]] == codes


def test_wide_pipeline_is_shown_around_the_culprit_by_global_ranks():
    ranks = tuple(range(3, 512, 8))
    rows = [",".join(f"{row}{kind}{n}" for kind in "FB" for n in range(500)) for row in range(64)]
    states = [at(rank, "running", f"{row}F{400 - 5 * row}", ranks=ranks, rows=rows) for row, rank in enumerate(ranks)]
    found = explain(*states, culprits=(ranks[30],))
    assert found.table[0][1:] == tuple(f"rank {rank}" for rank in ranks[27:33]) and len(found.table) < 22
    assert cells(found, found.blamed) == ["30F250"] and len(found.marked) == 5 and len(found.facts["positions"]) == 64


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_stored_plans_and_places_are_read_as_when_they_were_stored(tmp_path, sample):
    shutil.unpack_archive(sample, tmp_path, filter="data")
    then = json.loads((tmp_path / "run" / "verdict.json").read_text())["pipeline"]
    now = rankwatch_explain(*tools.examine(tmp_path / "run")).facts
    assert {name: now[name] for name in then} == then and then["microbatch"] is not None
