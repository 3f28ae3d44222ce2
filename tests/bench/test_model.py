"""What a fitted model answers, on networks whose true times are known."""

import random
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest

from rankwatch.backend import bus_factor
from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import Curve, Fitted, NotMeasured, inputs, picture
from rankwatch_bench.model.fitting import fit
from rankwatch_bench.model.sweep import FitOptions, MeasuredSweep

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "nccl-tests"
KIB, MIB, GIB = 2**10, 2**20, 2**30
SIZES = tuple(2**power for power in range(10, 31, 2))


def ring(ranks, size, gigabytes, latency=1e-5, collective="all_reduce"):
    return latency + size * bus_factor(collective, ranks) / gigabytes / 1e9


def curve(ranks=8, per_host=8, gigabytes=100, latency=1e-5, collective="all_reduce", sizes=SIZES):
    points = tuple((size, ring(ranks, size, gigabytes, latency, collective)) for size in sizes)
    return Curve(collective, ranks, per_host, points)


def sweep(source="a.log", **settings):
    made = curve(**settings)
    return MeasuredSweep(source, made.collective, made.ranks, made.ranks_per_host, made.points)


def ask(curves, ranks, size, per_host=None):
    return Fitted(tuple(curves)).predict(curves[0].collective, ranks, size, per_host)


@pytest.mark.parametrize("size", [KIB, 3 * KIB, 5 * MIB, GIB])
def test_size_within_the_sweep_is_answered_without_doubt(size):
    answer = ask([curve()], 8, size)
    assert (answer.seconds, answer.extrapolated, answer.guessed) == (pytest.approx(ring(8, size, 100)), (), False)


def test_step_between_protocols_is_kept():
    stepped = Curve("all_reduce", 8, 8, ((KIB, 1e-5), (2 * KIB, 9e-5), (4 * KIB, 3e-5)))
    assert [ask([stepped], 8, size * KIB).seconds for size in (1, 2, 3)] == pytest.approx([1e-5, 9e-5, 6e-5])


@pytest.mark.parametrize(("size", "side"), [(0, "below the smallest measured, 1 KiB"), (64 * GIB, "above the largest")])
def test_size_outside_the_sweep_continues_its_line_and_says_so(size, side):
    answer = ask([curve()], 8, size)
    assert answer.seconds == pytest.approx(ring(8, size, 100))
    assert side in answer.extrapolated[0]
    assert not answer.guessed


def test_size_that_nccl_tests_rounded_down_counts_as_measured():
    assert ask([curve(80, sizes=(KIB, GIB - 1024))], 80, GIB).extrapolated == ()


def test_sweep_that_is_all_latency_does_not_take_it_for_bandwidth():
    flat = [curve(sizes=(8, KIB, 16 * KIB))]
    assert ask(flat, 8, 128 * KIB).seconds == pytest.approx(ring(8, 128 * KIB, 100), rel=0.01)
    assert (ask(flat, 8, 128 * KIB).guessed, ask(flat, 8, GIB).guessed) == (False, True)


@pytest.mark.parametrize("size", [GIB // 4, 4 * GIB])
def test_single_size_gives_a_constant_bandwidth(size):
    assert ask([curve(sizes=(GIB,))], 8, size).seconds == pytest.approx(ring(8, size, 100), rel=0.04)


def test_ranks_between_two_measured_are_interpolated():
    answer = ask([curve(16, 8, 80, 0), curve(64, 8, 20, 0)], 32, GIB)
    assert (answer.seconds, answer.extrapolated) == (pytest.approx(ring(32, GIB, 40), rel=0.01), ())


def test_more_ranks_than_measured_follow_the_bus_factor_and_the_steps():
    small, large = (ask([curve(2, 2)], 8, size, 8) for size in (KIB, GIB))
    assert (small.seconds, large.seconds) == pytest.approx((3e-5, ring(8, GIB, 100)), rel=0.01)
    assert large.extrapolated == ("the number of ranks is above the nearest measured: 2 ranks on one host",)


def test_slow_first_row_is_not_taken_for_the_latency():
    cold = replace(curve(2, 2), points=((8, 1.0), *curve(2, 2).points))
    assert ask([cold], 8, GIB, 8).seconds == pytest.approx(ring(8, GIB, 100), rel=0.01)


def test_one_host_is_never_mixed_into_an_answer_for_several():
    curves = [curve(8, 8, 400), curve(64, 8, 40)]
    assert ask(curves, 16, GIB).seconds == pytest.approx(ring(16, GIB, 40), rel=0.01)
    assert ask(curves, 4, GIB).seconds == pytest.approx(ring(4, GIB, 400), rel=0.01)


@pytest.mark.parametrize(("per_host", "gigabytes"), [(1, 10), (2, 20), (4, 40), (8, 400), (None, 400)])
def test_ranks_per_host_choose_the_links(per_host, gigabytes):
    curves = [curve(8, 1, 10), curve(8, 4, 40), curve(8, 8, 400)]
    answer = ask(curves, 8, GIB, per_host)
    assert (answer.seconds, answer.guessed) == (pytest.approx(ring(8, GIB, gigabytes), rel=0.01), False)


def test_all_to_all_slows_as_less_of_it_stays_on_the_host():
    measured = [curve(16, 8, latency=0, collective="all_to_all")]
    assert ask(measured, 32, GIB).seconds / ask(measured, 16, GIB).seconds == pytest.approx(0.75 / 0.5, rel=0.01)


@pytest.mark.parametrize(
    ("measured", "asked", "reason"),
    [
        ((8, 8), (16, 8), "traffic between hosts was not measured"),
        ((16, 8), (8, 8), "one host alone was not measured"),
        ((16, 8), (2, 1), "1 per host was not measured"),
        ((16, None), (8, 8), "no measurement is known to have run over the same links"),
    ],
)
def test_other_links_than_were_measured_make_a_guess(measured, asked, reason):
    answer = ask([curve(*measured)], asked[0], GIB, asked[1])
    assert answer.guessed
    assert reason in answer.extrapolated[0]


def test_log_without_hosts_answers_for_its_own_ranks():
    curves = [curve(8, 8, 400), curve(16, None, 40)]
    assert ask(curves, 16, GIB).extrapolated == ()
    answer = ask(curves, 16, GIB, 8)
    assert (answer.seconds, answer.guessed) == (pytest.approx(ring(16, GIB, 40)), False)
    assert "does not say how many shared a host" in answer.extrapolated[0]


def test_one_rank_and_several_say_nothing_of_each_other():
    assert (ask([curve()], 1, GIB).seconds, ask([curve()], 1, GIB).guessed) == (0, True)
    with pytest.raises(NotMeasured, match="one rank only"):
        ask([curve(1, 1)], 2, GIB)


def test_unmeasured_collective_is_refused_with_those_that_were_measured():
    with pytest.raises(NotMeasured, match=r"no measurement of broadcast\. It has all_reduce"):
        Fitted((curve(),)).predict("broadcast", 8, KIB)


def test_send_borrows_from_sendrecv_until_it_is_measured():
    both = curve(collective="sendrecv", gigabytes=10), curve(collective="send", gigabytes=20)
    borrowed, own = (Fitted(curves).predict("send", 8, GIB) for curves in (both[:1], both))
    assert borrowed.seconds / own.seconds == pytest.approx(2, rel=0.01)
    assert (borrowed.extrapolated, own.extrapolated) == (("send is taken to be as slow as sendrecv",), ())


@pytest.mark.parametrize("call", [(0, 8), (2**40, 8), (8, -1), (8, 2**70), (8, 8, -1)], ids=str)
def test_impossible_call_is_refused(call):
    with pytest.raises(BadInput, match="no call has"):
        Fitted((curve(),)).predict("all_reduce", *call)


def test_any_model_gives_back_its_measurements_and_a_finite_time_elsewhere():
    chance = random.Random(3)
    for _ in range(100):
        collective, curves = chance.choice(COLLECTIVES[:-1]), {}
        for _ in range(chance.randint(1, 5)):
            ranks = chance.choice([2, 3, 8, 16, 80])
            per_host = chance.choice([None, 1, 2, min(ranks, 8)])
            sizes = sorted(chance.sample(SIZES, chance.randint(1, 5)))
            points = tuple((size, 10 ** chance.uniform(-7, 1)) for size in sizes)
            curves[ranks, per_host] = Curve(collective, ranks, per_host, points)
        model = Fitted(tuple(curves.values()))
        for one in (one for one in model.curves if one.ranks_per_host):
            size, seconds = chance.choice(one.points)
            answer = model.predict(collective, one.ranks, size, one.ranks_per_host)
            assert (answer.seconds, answer.extrapolated) == (pytest.approx(seconds), ())
        for _ in range(10):
            call = chance.randint(2, 200), chance.choice([0, 1, 3 * MIB, 2**60]), chance.choice([None, 1, 3, 8, 500])
            answer = model.predict(collective, *call)
            assert 0 < answer.seconds < float("inf")
            assert answer.extrapolated or not answer.guessed


def test_repeated_runs_give_their_median_and_an_odd_one_is_named():
    warnings = []
    runs = [sweep(gigabytes=100), sweep("b.log", gigabytes=90), sweep("c.log", gigabytes=1, latency=1e-3)]
    assert fit(runs, warnings.append).predict("all_reduce", 8, GIB).seconds == pytest.approx(ring(8, GIB, 90))
    (warning,) = warnings
    assert "times as long in c.log as in a.log" in warning


def test_runs_on_different_sizes_merge_without_a_zigzag():
    runs = [sweep(latency=0), sweep(latency=0, gigabytes=80, sizes=[size + size // 8 for size in SIZES])]
    inner = fit(runs).curves[0].points[1:-1]
    assert [size / seconds for size, seconds in inner] == pytest.approx([inner[0][0] / inner[0][1]] * len(inner))


@pytest.mark.parametrize("field", ["hardware", "backend"])
def test_runs_on_different_clusters_are_pointed_out(field):
    warnings = []
    fit([replace(sweep(), **{field: "old"}), replace(sweep("b.log"), **{field: "new"}), sweep()], warnings.append)
    assert warnings == [f"a model describes one cluster, but these differ in their {field}: old in a.log, new in b.log"]


def test_plot_has_dots_where_measured_and_is_dotted_where_extrapolated():
    measured, other = picture.series(Fitted((curve(),)), ranks=[8, 16])
    assert list(measured.dots) == list(curve().points)
    assert (measured.line[0][0], measured.line[-1][0]) == (KIB, GIB)
    assert [(part[0][0], part[-1][0]) for part in measured.dashed] == [(KIB // 4, KIB), (GIB, 4 * GIB)]
    assert (other.dots, other.line, len(other.dashed)) == ([], [], 1)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public logs")
def test_every_second_size_of_the_public_logs_is_predicted_within_two_percent():
    errors = []
    for path in sorted(set(PUBLIC.glob("*.log")) - {PUBLIC / "h100_failed_run.log"}):
        name = next((name for name in ("all_gather", "alltoall", "broadcast") if name in path.name), "all_reduce")
        for whole in inputs.read([str(path)], FitOptions(name.replace("alltoall", "all_to_all"))):
            model = fit([replace(whole, points=whole.points[::2])])
            for size, seconds in whole.points[1:-1:2]:
                errors.append(abs(model.predict(whole.collective, whole.ranks, size).seconds / seconds - 1))
    assert len(errors) > 100
    assert median(errors) <= 0.02
