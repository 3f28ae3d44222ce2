"""Each kind of error, at its rank, step and action."""

from pathlib import Path

import pytest

from rankwatch_pipeline import BadInput, InvalidSchedule, check, load

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "schedules"
LAST = "1F0 1B0 1F1 1B1"
SENDER = "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1"
RECEIVER = "1RECV_F0 1F0 1B0 1SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1"


def rows(*texts):
    return [[cell.strip("-").replace(")", ")OVERLAP_F_B") for cell in text.split()] for text in texts]


def found(problems):
    return [(one.rank, one.step, one.action, one.code) for one in problems]


@pytest.mark.parametrize(
    "texts",
    [
        ["0F0 0B0"],
        ["0F1 0F0 0I0 0B1 0W0", LAST],
        [f"{SENDER} 0REDUCE_GRAD", f"{RECEIVER} 1REDUCE_GRAD"],
        ["0F0 2F0 2B0 0B0", "1F0 3F0 3B0 1B0"],
        ["0F0 3F0 3B0 0B0", "1F0 2F0 2B0 1B0"],
        ["1F0 1B0", "0F0 2F0 3F0 3B0 2B0 0B0"],
        ["0F0 0F1 0B0 0B1", "1F0 (1F1;1B0) 1B1"],
    ],
    ids=["alone", "mixed backwards", "with messages", "looped", "V", "uneven", "overlap"],
)
def test_valid_schedule_passes(texts):
    result = check(rows(*texts))
    assert result and result.errors == result.warnings == ()
    result.raise_if_invalid()


@pytest.mark.parametrize(
    ("texts", "expected", "words"),
    [
        (["0F0 0F1 0B0 0B1", f"{LAST} 7F0"], [(1, 4, "7F0", "range")], "stage 7 is out of range"),
        (["0F0 0F1 0B0 0B1 0F999999999", LAST], [(0, 4, "0F999999999", "range")], "the last is 1"),
        (["0F0 0F1 0B0", f"{LAST} 0B1"], [(1, 4, "0B1", "placement")], "stage 0 is on rank 0"),
        (["0F0 0B0", "1F0 1B0", "3F0 3B0"], [(None, None, "", "missing")], "stage 2 is missing"),
        (["0F0 0F1 0B0 0B1 0B0", LAST], [(0, 4, "0B0", "duplicate")], "0B0 (step 2)"),
        (["0F0 0F1 0B0 0B1 0W1", LAST], [(0, 4, "0W1", "duplicate")], "the whole backward"),
        (["0F0 0B0", LAST], [(0, 2, "0F1", "missing")], "no forward and no backward of microbatch 1"),
        (["0F0 0F1 0B0 0I1", LAST], [(0, 3, "0I1", "missing")], "0W1, is missing"),
        (["0F0 0F1 0B0 0W1", LAST], [(0, 3, "0W1", "missing")], "0I1, is missing"),
        (["0F0 0F1 0B0 0W1 0I1", LAST], [(0, 3, "0W1", "order")], "before its input backward"),
        (["0F0 0F1 0B0 0B1", "1F1 1F0 1B0 1B1"], [(1, 0, "1F1", "order")], "wrong losses"),
        (["1F0 0F0 1B0 0B0"], [(0, 0, "1F0", "order")], "whose output it needs"),
        (["(0F0;1F0) 1B0 0B0"], [(0, 0, "1F0", "order")], "overlaps with 0F0"),
        (["0F0 0F1 0B0 0REDUCE_GRAD 0B1", f"{LAST} 1REDUCE_GRAD"], [(0, 3, "0REDUCE_GRAD", "order")], "0B1 (step 4)"),
        (["0F0 0B0 0REDUCE_GRAD 0REDUCE_GRAD"], [(0, 3, "0REDUCE_GRAD", "duplicate")], "scaled"),
        ([SENDER.replace("0RECV_B1 ", ""), RECEIVER], [(0, 6, "0B1", "missing")], "0RECV_B1, is missing"),
        ([SENDER.replace("0F1 0SEND_F1", "0SEND_F1 0F1"), RECEIVER], [(0, 2, "0SEND_F1", "order")], "it sends"),
        ([SENDER, RECEIVER.replace("1RECV_F1 1F1", "1F1 1RECV_F1")], [(1, 4, "1F1", "order")], "its receive"),
        ([SENDER, f"{RECEIVER} 1SEND_F0"], [(1, 8, "1SEND_F0", "pairing")], "last stage"),
        (["0F0 0SEND_F0 1F0 1B0 0B0"], [(0, 1, "0SEND_F0", "pairing")], "on the same rank"),
        (["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"], [(0, 1, "0B0", "cycle"), (1, 1, "1F1", "cycle")], "waits at 1F1"),
        (["0F0 (0F1;0B0) 0B1", "1F0 1F1 1B0 1B1"], [(0, 1, "0B0", "cycle"), (1, 1, "1F1", "cycle")], "ranks 0, 1"),
    ],
)
def test_error_is_placed_and_explained(texts, expected, words):
    result = check(rows(*texts))
    assert found(result.errors) == expected and words in result.errors[0].reason


def test_messages_of_different_stages_share_one_order_between_two_ranks():
    first = "0F0 0SEND_F0 2RECV_F0 2F0 2B0 2SEND_B0 0F1 0SEND_F1 2RECV_F1 2F1 2B1 2SEND_B1 0RECV_B0 0B0 0RECV_B1 0B1"
    second = "1RECV_F0 1F0 1SEND_F0 {} 1F1 1SEND_F1 1RECV_B1 1B0 1SEND_B0 1B1 1SEND_B1"
    assert check(rows(first, second.format("1RECV_B0 1RECV_F1")))
    swapped = check(rows(first, second.format("1RECV_F1 1RECV_B0")))
    assert found(swapped.errors) == [(1, 3, "1RECV_F1", "pairing"), (1, 4, "1RECV_B0", "pairing")]


def test_every_error_is_reported_and_marked_in_the_table():
    result = check(rows("0F0 0F0 0B0 0F1 0B1 0F2 0B2 0F3 0B3 0F4", "1F0 1F1 1B0 1B1 1F2 1F3 1B2 1B3 1F4 1B4 9F0"))
    cycles = [(0, 2, "0B0", "cycle"), (0, 6, "0B2", "cycle"), (1, 1, "1F1", "cycle"), (1, 5, "1F3", "cycle")]
    assert found(result.errors) == [
        (0, 1, "0F0", "duplicate"),
        (0, 9, "0F4", "missing"),
        (1, 10, "9F0", "range"),
        *cycles,
    ]
    assert all(f"! {error.action}" in str(result) for error in result.errors) and str(result).count("!") == 7
    with pytest.raises(InvalidSchedule, match="7 errors"):
        result.raise_if_invalid()


def test_rank_that_only_waits_for_a_cycle_is_no_part_of_it():
    result = check(rows("0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1", "2F0 2F1 2B0 2B1"))
    assert found(result.errors) == [(1, 1, "1B0", "cycle"), (2, 1, "2F1", "cycle")]


def test_stated_sizes_override_the_inferred_ones():
    schedule = rows("0F0 0F1 0B0 0B1", LAST)
    assert [error.action for error in check(schedule, microbatches=1).errors] == ["0F1", "0B1", "1F1", "1B1"]
    assert "microbatches 2 to 99999" in check(schedule, microbatches=100_000).errors[0].reason
    assert "stages 2 to 3 are missing" in str(check(schedule, stages=4))
    for sizes in ({"stages": 0}, {"microbatches": 10**9}):
        with pytest.raises(BadInput, match="out of bounds"):
            check(schedule, **sizes)


def test_idle_cells_count_only_in_lockstep():
    assert check(rows("0F0 - - 0B0", "- 1F0 1B0"), lockstep=True) and check(rows("0F0 0B0", "1F0 1B0"))
    hurried = check(rows("0F0 - 0B0", "- 1F0 1B0"), lockstep=True)
    assert found(hurried.errors) == [(0, 2, "0B0", "order")]


def test_lockstep_runs_single_computations_and_sends_to_a_neighbour_on_the_same_rank():
    result = check(rows("0F0 0F1 - - 0B0 0B1 0REDUCE_GRAD", "- 1F0 (1F1;1B0) 1B1"), lockstep=True)
    assert found(result.errors) == [(0, 6, "0REDUCE_GRAD", "lockstep"), (1, 2, "1B0", "lockstep")]
    assert found(check(rows("0F0 1F0 1B0 0B0"), lockstep=True).warnings) == [(0, 0, "0F0", "lockstep")]


def test_schedule_with_messages_is_warned_that_nothing_will_scale_its_gradients():
    result = check(rows(SENDER, RECEIVER))
    assert result.ok and ["no REDUCE_GRAD" in warning.reason for warning in result.warnings] == [True, True]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["0UNSHARD 0F0 0RESHARD 0B0"], (0, 3, "0B0", "sharding")),
        (["0UNSHARD 0F0 0UNSHARD 0B0 0RESHARD"], (0, 2, "0UNSHARD", "sharding")),
        (["0UNSHARD 0F0 0B0 0RESHARD 0RESHARD"], (0, 4, "0RESHARD", "sharding")),
        (["0F0 0B0 0REDUCE_GRAD", "1F0 1B0"], (1, 1, "1B0", "missing")),
    ],
)
def test_what_is_wrong_only_with_some_settings_is_a_warning(texts, expected):
    result = check(rows(*texts))
    assert result.ok and found(result.warnings) == [expected] and "warning: " in str(result)


def test_reprs_stay_short_however_large_the_schedule():
    large = [[f"{rank}{kind}{n}" for kind in "FB" for n in range(500)] for rank in range(40)]
    text = repr(load(large))
    assert len(text) < 400 and "[39F0, 39F1, 39F2, ..., 39B497, 39B498, 39B499]" in text and "microbatches=500" in text
    assert repr(check([row[::-1] for row in large])).startswith("Result(ok=False, errors=")
    assert str(load(rows("0F0 - 0B0", "1F0 1B0"))).splitlines()[-1].split() == ["2", "0B0"]


@pytest.mark.parametrize("source", [3, None, {1: ["0F0"]}, ["0F0,0B0"], [], [[None]]])
def test_what_is_no_schedule_is_refused(source):
    with pytest.raises(BadInput):
        check(source)


REASONS = {
    "b_before_f": ["order"],
    "comms_missing_send": ["missing"],
    "comms_swapped_recv": ["pairing", "pairing"],
    "duplicate_forward": ["duplicate"],
    "last_stage_forward_order": ["order"],
    "missing_backward": ["missing"],
    "stage_out_of_range": ["range"],
    "torch213_1F1B_pp2_s2_mb4": ["missing", "range"],
    "torch213_1F1B_pp4_s4_mb8": ["missing", "range"],
}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs ../shared")
def test_every_valid_sample_passes_and_every_broken_one_is_refused_for_its_reason():
    with pytest.raises(BadInput, match=r"(?s)row 1, column 1: '0F0 0F9'.*row 1, column 2: '0F1x'"):
        check(SAMPLES / "broken_trailing_garbage.csv")
    files = [path for path in SAMPLES.glob("*.csv") if "garbage" not in path.name]
    assert len(files) > len(REASONS)
    for path in files:
        result = check(path)
        expected = REASONS[path.stem.removeprefix("broken_")] if path.name.startswith("broken_") else []
        unscaled = result.schedule.has_comms and "REDUCE_GRAD" not in path.read_text()
        assert [error.code for error in result.errors] == expected, path.name
        assert [warning.code for warning in result.warnings] == ["missing"] * 2 * unscaled, path.name
