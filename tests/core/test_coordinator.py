"""Attempts over time, on a scripted snapshot source and with no process, file or clock."""

from dataclasses import dataclass, field

import pytest

from rankwatch import Snapshot, Verdict
from rankwatch.watch.coordinator import Coordinator
from rankwatch.watch.evidence import Evidence, Finding
from rankwatch.watch.snapshot_source import Details, Observation, SnapshotSource, WorldView
from rankwatch.watch.timings import WatchTimings

TIMINGS = WatchTimings()
STALL_AFTER = 60.0
NEVER = float("inf")

WELL = Verdict("none", "")
UNKNOWN = Verdict("unknown", "")
STALLED = Verdict("stalled", "", culprits=(1,), waiting=(0,))
SKIPPED = Verdict("skipped", "", proven=True, culprits=(1,), waiting=(0,))
PROVISIONAL = Verdict("skipped", "", proven=True, culprits=(1,), waiting=(0,), provisional=True)
DEADLOCK = Verdict("deadlock", "", proven=True, culprits=(0, 1), waiting=(0, 1))
DIED = Verdict("died", "", proven=True, culprits=(1,), waiting=(0,))


@dataclass(eq=False)
class ScriptedView(WorldView):
    verdict: Verdict = WELL
    early: Verdict = WELL
    """What it gives for a short `stall_after`."""
    details: Details = Details.UNCHANGED
    is_failing: bool = False
    has_long_wait: bool | None = None
    is_settled: bool = True
    is_over: bool = False
    is_superseded: bool = False
    end_times: tuple = (None,)
    restarts_left: bool = False
    now: float = 0.0

    def observe(self, state, now, *, last):
        self.now = now
        return Observation(True, self.is_failing, self.has_long_wait, self.is_settled)

    def judge(self, stall_after, *, timed_out=False):
        verdict = self.verdict if stall_after == STALL_AFTER else self.early
        return Finding(verdict, Evidence(2, (), self.now, stall_after), {"journal": [b""]}, Snapshot(2, {}))

    def request_details(self, finding, *, thorough):
        return self.details

    def end_judging(self, state, finding, cost):
        pass

    def release(self):
        pass


@dataclass
class ScriptedSource(SnapshotSource):
    views: list = field(default_factory=list)

    def refresh(self, now, *, last):
        return self.views

    def is_over(self, view, now):
        return view.is_over

    def close(self, views):
        pass

    def is_superseded(self, view, *, is_failing):
        return view.is_superseded

    def may_release(self, view, *, has_fault):
        return True


def coordinator_of(*views):
    return Coordinator(ScriptedSource(list(views)), STALL_AFTER, TIMINGS)


def attempt_after(*steps):
    """One update a second, from 0. Each step changes some of the view's fields."""
    coordinator = coordinator_of(view := ScriptedView())
    for now, changes in enumerate(steps):
        vars(view).update(changes)
        coordinator.update(float(now))
    return coordinator.current


@pytest.mark.parametrize(
    ("first", "then", "is_failing", "stands"),
    [
        (STALLED, WELL, False, WELL),
        (STALLED, UNKNOWN, True, STALLED),
        (STALLED, DIED, True, DIED),
        (SKIPPED, WELL, False, SKIPPED),
        (DEADLOCK, WELL, False, WELL),
        (DEADLOCK, WELL, True, DEADLOCK),
    ],
)
def test_verdict_is_withdrawn_only_if_its_wait_was_resolved(first, then, is_failing, stands):
    assert attempt_after({"verdict": first}, {"verdict": then, "is_failing": is_failing}).state.verdict == stands


@pytest.mark.parametrize(("between", "stands"), [({}, STALLED), ({"has_long_wait": False}, UNKNOWN)])
def test_suspicion_stands_in_for_a_wait_that_is_cut_short_and_not_for_one_that_was_over(between, stands):
    steps = ({"early": STALLED, "has_long_wait": True}, between, {"verdict": UNKNOWN, "is_failing": True})
    assert attempt_after(*steps).state.verdict == stands


@pytest.mark.parametrize(
    ("changes", "stands"),
    [
        ({"verdict": SKIPPED, "details": Details.PENDING}, WELL),
        ({"verdict": STALLED, "is_settled": False}, WELL),
        ({"verdict": SKIPPED, "is_settled": False}, SKIPPED),
    ],
)
def test_verdict_waits_for_details_and_an_unproven_one_for_the_news_of_a_failure(changes, stands):
    assert attempt_after(changes).state.verdict == stands


def test_last_judging_waits_for_nothing():
    coordinator = coordinator_of(ScriptedView(STALLED, details=Details.PENDING, is_settled=False))
    coordinator.update(0.0, last=True)
    assert coordinator.current.state.verdict == STALLED


def test_answer_to_a_timeout_is_no_verdict_until_the_job_fails():
    attempt = attempt_after({"early": STALLED})
    assert (attempt.explain(0.0, waited=10.0), attempt.state.verdict) == (STALLED, WELL)
    attempt.view.is_failing = True
    attempt.update(1.0, last=False)
    assert attempt.state.verdict == STALLED


@pytest.mark.parametrize(
    ("changes", "wait"),
    [
        ({"verdict": SKIPPED}, TIMINGS.confirm),
        ({"verdict": PROVISIONAL}, TIMINGS.confirm_provisional),
        ({"verdict": UNKNOWN, "is_failing": True}, TIMINGS.confirm_unknown),
    ],
)
def test_verdict_is_news_once_it_has_stood(changes, wait):
    state = attempt_after(changes).state
    assert not state.has_news(wait - 0.01) and state.has_news(wait)


@pytest.mark.parametrize(
    ("changes", "grace"),
    [
        ({"verdict": SKIPPED}, 3),
        ({"verdict": PROVISIONAL}, 10),
        ({"verdict": SKIPPED, "is_failing": True}, 10),
        ({"verdict": DIED, "is_failing": True}, 10),
        ({"verdict": DIED, "is_failing": True, "restarts_left": True}, 60),
        ({"verdict": SKIPPED, "end_times": (1.0, 2.0)}, 62),
    ],
)
def test_proven_fault_ends_the_job_after_the_documented_grace(changes, grace):
    attempt = attempt_after(changes)
    assert not attempt.should_end(grace - 0.01, NEVER) and attempt.should_end(grace, NEVER)


def test_unproven_fault_ends_the_job_only_with_kill_after():
    attempt = attempt_after({"verdict": STALLED})
    assert [attempt.should_end(100.0, kill_after) for kill_after in (NEVER, 101.0, 100.0)] == [False, False, True]


@pytest.mark.parametrize("is_superseded", [False, True])
def test_fault_describes_the_job_until_a_later_world_supersedes_it(is_superseded):
    coordinator = coordinator_of(ScriptedView(SKIPPED, is_over=True, is_superseded=is_superseded), ScriptedView())
    coordinator.update(0.0)
    coordinator.release_closed()
    first, second = coordinator.attempts
    assert coordinator.current is (second if is_superseded else first)
    assert first.state.verdict == SKIPPED and bool(first.state.finding.journals) != is_superseded


def test_closed_attempt_is_not_judged_again_and_the_latest_is_never_closed():
    coordinator = coordinator_of(*(views := [ScriptedView(is_over=True), ScriptedView(is_over=True)]))
    coordinator.update(0.0)
    for view in views:
        view.verdict = SKIPPED
    coordinator.update(1.0)
    assert [attempt.state.verdict for attempt in coordinator.attempts] == [WELL, SKIPPED]
