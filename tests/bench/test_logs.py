"""`rankwatch model fit` on logs of nccl-tests, made up here in each layout, and on public ones."""

import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from rankwatch.backend import bus_factor
from rankwatch_bench.cli.model import model as command
from rankwatch_bench.collectives import named
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import inputs, load, logs
from rankwatch_bench.model.sweep import FitOptions

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "nccl-tests"
SIZES = [2**power for power in range(10, 31, 4)]
INFO = "gpu-a:412:530 [0] NCCL INFO Channel 00/02 :    0   1   2   3"
FAILURE = (
    "gpu-b: Test NCCL failure common.cu:401 'unhandled system error / '\n .. gpu-b pid 7: Test failure common.cu:9\n"
)


def micros(size):
    return round(30 + size / 1e5, 1)


def log(program="all_reduce", ranks=16, per_host=8, *, old=False, groups=1, extra=("", ""), end="", devices=True):
    """In place, each call takes twice as long."""
    collective = named(program)
    lines = [] if old else [f"# Collective test starting: {program}_perf"]
    lines += [f"# nThread 1 nGpus 1 minBytes 1024 maxBytes {SIZES[-1]} step: 16(factor) warmup iters: 5 iters: 20"]
    for rank in range(ranks * groups * devices):
        group = "" if old else f"Group {rank % groups:2} "
        host, device = divmod(rank, per_host)
        lines += [f"#  Rank {rank:2} {group}Pid {rank + 99:6} on gpu-{host} device {device:2} [0x07] Test GPU"]
    names = f"time algbw busbw {'error' if old else '#wrong'} {extra[0]}"
    lines += [f"#  size  count  type  redop {'' if old else 'root'}  {names}  {names}", "#  (B)  (elements)  (us)"]
    reduce_op = "sum" if "reduce" in collective else "" if old else "none"
    for size in SIZES:
        line = f"{size:12}  {size // 4:12}  float  {reduce_op:>6}{'' if old else '      -1'}"
        for time in (micros(size), 2 * micros(size)):
            algbw, factor = size / time / 1e3, bus_factor(collective, ranks)
            line += f"  {time:7.1f}  {algbw:6.2f}  {algbw * factor:6.2f}  {'2e-07' if old else '0':>5}{extra[1]}"
        lines += [line + end]
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.5", "#", ""])


def sweeps(text, **options):
    return logs.read("run.log", text, FitOptions(**options))


def times(sweep):
    return {size: round(seconds * 1e6, 1) for size, seconds in sweep.points}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def without(word, text):
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(word, line))


def fit(tmp_path, text, *flags):
    (tmp_path / "run.log").write_bytes(text.encode())
    return CliRunner().invoke(command, ["fit", str(tmp_path / "run.log"), "-o", str(tmp_path / "m.json"), *flags])


EXPECTED = {size: micros(size) for size in SIZES}
PASTES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "mpirun": each_line(lambda line: f"[1,0]<stdout>:{line}"),
    "mpirun's tag inside a row": lambda text: text.replace("      -1", "      -1[job@1,0]<stdout>: "),
    "srun": each_line(lambda line: f" 0: {line}"),
    "timestamps": each_line(lambda line: f"2025-03-04T10:11:12.123456Z {line}"),
    "syslog": each_line(lambda line: f"Mar  4 10:11:12 gpu-a job[77]: {line}"),
    "docker compose": each_line(lambda line: f"launcher-1  | {line}"),
    "colour": each_line(lambda line: f"\x1b[32m{line}\x1b[0m"),
    "quoted in a mail": each_line(lambda line: f"> {line}\n>"),
    "markdown": lambda text: f"It ran on 2 hosts:\n```\n{text}```\nWhy is it slow?",
    "web page": lambda text: re.sub(" +", "\xa0", text.replace("# ", "")),
    "tabs": lambda text: re.sub(" +", "\t", text),
    "wrapped": each_line(lambda line: re.sub(r"^(\s+(?:\S+\s+){10})", "\\1\n", line)),
    "NCCL between rows": each_line(lambda line: f"{line}\n{INFO}"),
    "NCCL after a row's start": lambda text: text.replace("      -1", f"      -1{INFO}\n{INFO}\n"),
    "NCCL between a row's halves": lambda text: text.replace("      0  ", f"      0{INFO}\n  "),
    "NCCL in a row under srun": lambda text: PASTES["srun"](PASTES["NCCL after a row's start"](text)),
    "NCCL with its own clock": lambda text: text.replace("      -1", f"      -1[2025-03-04 10:11:12] {INFO}\n"),
    "UCX in a row": lambda text: text.replace("      -1", "      -1[17.5] [a:7:0] ucp.c:9 UCX WARN 1 2 3\n0 1 2 up\n"),
    "hidden host names": lambda text: re.sub(r"gpu-\d", "xxx", text),
    "the end of the paste lost": lambda text: text[: text.index("# Out of")],
}


@pytest.mark.parametrize("paste", PASTES)
def test_paste_gives_the_model_of_the_clean_log(tmp_path, paste):
    result = fit(tmp_path, PASTES[paste](log()))
    assert (result.exit_code, result.stderr) == (0, "")
    (curve,) = load(tmp_path / "m.json").curves
    assert (curve.collective, curve.ranks, curve.ranks_per_host, times(curve)) == ("all_reduce", 16, 8, EXPECTED)


@pytest.mark.parametrize("paste", ["clean", "mpirun", "srun"])
def test_log_that_a_terminal_has_wrapped_reads_the_same_at_any_width(paste):
    text = PASTES[paste](log())
    for width in range(50, 140):
        wrapped = re.sub(f"(.{{{width}}})(?=.)", "\\1\n", text)
        (sweep,) = sweeps(wrapped, warn=pytest.fail)
        assert (sweep.ranks, sweep.ranks_per_host, times(sweep)) == (16, 8, EXPECTED), width


def test_time_that_disagrees_with_its_bandwidth_is_reported_in_any_row(tmp_path):
    assert "4 MiB in 1.90 us is not the 58.34 GB/s" in fit(tmp_path, log().replace(" 71.9 ", " 1.9 ")).stderr


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        {"program": "all_reduce", "old": True},
        {"program": "alltoall", "old": True},
        {"program": "sendrecv"},
        {"program": "gather", "end": "  2025-03-04 10:11:12"},
        {"program": "reduce", "end": "  RING  SIMPLE  4"},
        {"program": "scatter", "extra": ("i_min i_max i_p99 i_cv%", "  29.10  33.20  33.00  1.20")},
    ],
    ids=str,
)
def test_each_layout_of_columns_is_read(layout, in_place):
    (sweep,) = sweeps(log(**layout), collective=named(layout["program"]), in_place=in_place)
    assert times(sweep) == {size: time * (1 + in_place) for size, time in EXPECTED.items()}


def test_root_column_is_not_taken_for_the_time():
    (sweep,) = sweeps(log("broadcast").replace("      -1", "       0").replace("10767.4", "  10767"))
    assert times(sweep) == EXPECTED | {2**30: 10767}


def test_first_versions_count_in_milliseconds():
    text = "#   Rank  0 on a device  0 [0x06] V100\n#   Rank  1 on a device  1 [0x07] V100\n"
    text += "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
    text += "  8000000  2000000  float  sum  0.200  40.00  40.00  0e+00  0.200  40.00  40.00  0e+00\n"
    assert times(*sweeps(text + " Out of bounds values : 0 OK", collective="all_reduce")) == {8000000: 200}


def test_old_all_gather_whose_algbw_has_the_factor_in_it_shows_its_ranks():
    text = re.sub(r"\d+\.\d\d +(\d+\.\d\d)", r"\1 \1", log("all_gather", 8, old=True, devices=False))
    assert sweeps(text, collective="all_gather")[0].ranks == 8


def test_split_groups_are_measured_as_one_group():
    (sweep,) = sweeps(log(ranks=4, per_host=8, groups=8))
    assert (sweep.ranks, sweep.ranks_per_host) == (4, 1)


def test_joined_logs_keep_their_own_collective_and_ranks():
    found = sweeps(log("alltoall", 4) + log(old=True, ranks=2) + log("broadcast"), collective="all_reduce")
    assert [(one.collective, one.ranks) for one in found] == [("all_to_all", 4), ("all_reduce", 2), ("broadcast", 16)]


def test_pasted_command_line_names_the_collective():
    (sweep,) = sweeps("$ mpirun -np 16 ./build/all_gather_perf -b 1K -e 1G\n" + log("all_gather", old=True))
    assert sweep.collective == "all_gather"


def test_hypercube_is_left_out_by_name(tmp_path):
    result = fit(tmp_path, log("sendrecv").replace("sendrecv", "hypercube") + log())
    assert "hypercube_perf is left out" in result.stderr
    assert [curve.collective for curve in load(tmp_path / "m.json").curves] == ["all_reduce"]


def test_ranks_from_bandwidths_are_right_or_asked_for():
    chance, inferred = random.Random(7), 0
    for _ in range(40):
        program, ranks = chance.choice(["all_reduce", "alltoall", "broadcast"]), int(2 ** chance.uniform(1, 11))
        text = log(program, ranks, devices=False)
        try:
            assert sweeps(text)[0].ranks == ranks
            inferred += 1
        except BadInput as error:
            assert "Pass --ranks" in str(error)
            assert sweeps(text, ranks=ranks)[0].ranks == ranks
    assert 10 < inferred < 40


@pytest.mark.parametrize(("dropped", "per_host"), [(r"Rank +([2-9]|1[0-4]) ", None), (r"Rank 1\d", 8)])
def test_shortened_device_list_does_not_shrink_the_world(dropped, per_host):
    (sweep,) = sweeps(without(dropped, log()))
    assert (sweep.ranks, sweep.ranks_per_host) == (16, per_host)


TRAILING_OFF = re.sub(r"(?s)#  Rank  2 .*Test GPU", "# ...", log("broadcast"))


def test_flag_gives_the_ranks_of_a_list_that_trails_off():
    assert sweeps(TRAILING_OFF, ranks=16)[0].ranks == 16


@pytest.mark.parametrize(("flag", "per_host"), [("4", 4), ("32", 16)])
def test_ranks_per_host_come_from_the_flag_when_no_devices_are_listed(tmp_path, flag, per_host):
    assert fit(tmp_path, log(devices=False), "--ranks-per-host", flag).exit_code == 0
    assert load(tmp_path / "m.json").curves[0].ranks_per_host == per_host


def test_ranks_that_each_see_one_device_are_still_on_one_host():
    assert sweeps(re.sub(r"device +\d", "device 0", log()))[0].ranks_per_host == 8


def test_nccls_own_lines_give_the_ranks_that_the_bandwidths_cannot():
    said = "a:1:2 [0] NCCL INFO comm 0x55 rank 0 nRanks 512 nNodes 128 localRanks 4 localRank 0 MNNVL 0\n"
    (sweep,) = sweeps(log("broadcast", devices=False).replace("#  size", said + "#  size"))
    assert (sweep.ranks, sweep.ranks_per_host) == (512, 4)


def test_count_of_one_part_gives_the_ranks_that_the_bandwidths_cannot():
    text = log("all_gather", 256, devices=False)
    with pytest.raises(BadInput, match="Pass --ranks"):
        sweeps(text)
    assert sweeps(re.sub(r"\d+(?=  float)", lambda count: str(int(count[0]) // 256), text))[0].ranks == 256


def test_one_retyped_bandwidth_costs_the_check_of_the_ranks_only(tmp_path):
    result = fit(tmp_path, log().replace("186.98", "180.00"))
    assert "16 ranks are not checked" in result.stderr
    assert times(*load(tmp_path / "m.json").curves) == EXPECTED


def test_times_that_contradict_their_bandwidth_are_pointed_out(tmp_path):
    assert "1 GiB in 10.8 us is not the 99.72 GB/s" in fit(tmp_path, log().replace("10767.4", "10.7674")).stderr


def test_bare_rows_fit_with_a_warning_that_they_may_be_cut_off(tmp_path):
    result = fit(tmp_path, without("#", log()), "--collective", "all_reduce")
    assert "may be cut off" in result.stderr
    assert times(*load(tmp_path / "m.json").curves) == EXPECTED


CUT = log()[: log().index("    67108864      16777216")]
ALONE = each_line(lambda line: f"{line}\n{line.replace('gpu-0', 'gpu-1')}")(log(ranks=1))
REFUSED = {
    "failed": (without("^ ", CUT) + FAILURE, [], "all_reduce_perf failed: Test NCCL failure.*unhandled system error"),
    "failed at its start": (FAILURE, [], "line 1: the run failed"),
    "failed in a row": (CUT + "  67108864  16777216  float  sum  -1" + FAILURE, [], "failed.*--partial"),
    "cut after a row": (CUT, [], "cut off at 4 MiB.*--partial"),
    "cut in a row": (CUT[:-20], [], "cut off in the middle of a row"),
    "cut before the rows": (log()[:300], [], "cut off before its first row"),
    "cut, then run again": (CUT + log(), [], "cut off at 4 MiB"),
    "wrong elements": (log().replace("      0\n", "     12\n"), [], "12 wrong elements at 1 KiB"),
    "out of bounds": (log(old=True).replace("0 OK", "3 FAILED"), [], "3 values out of bounds"),
    "no name": (log(old=True), [], "does not name its collective. Pass --collective"),
    "wrong name": (log(old=True), ["--collective", "all_gather"], "Check --collective"),
    "no reduction": (log("all_gather", old=True), ["--collective", "reduce_scatter"], "no reduce op"),
    "another name": (log(), ["--collective", "broadcast"], "--collective broadcast contradicts"),
    "no ranks": (log("broadcast", devices=False), [], "no whole list of devices.*Pass --ranks"),
    "other ranks": (log(), ["--ranks", "8"], "--ranks 8 contradicts.*16 ranks"),
    "other ranks than the bandwidths'": (log(devices=False), ["--ranks", "8"], "--ranks 8 contradicts.*16 ranks"),
    "other hosts": (log(), ["--ranks-per-host", "4"], "--ranks-per-host 4 contradicts"),
    "larger hosts": (log(), ["--ranks-per-host", "32"], "--ranks-per-host 32 contradicts"),
    "launch times": (log().replace(" time ", " cputime "), [], "without -C 1"),
    "empty": ("", [], "is empty"),
    "not text": ("\x1f\x8b\x08\0", [], "not UTF-8 text"),
    "NCCL's warning": (CUT + "a:1:2 [0] net.cc:9 NCCL WARN Cable is out\n", [], "cut off.*NCCL warned: Cable is out"),
    "ranks that ran alone": (ALONE, [], "each ran alone.*MPI=1"),
    "list shorter than -g": (log("broadcast", 3).replace("nGpus 1", "nGpus 8"), [], "no whole list of devices"),
    "list that trails off": (TRAILING_OFF, [], "no whole list of devices.*Pass --ranks"),
    "one endless line": ("1 " * 200_000, [], "holds neither"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_log_is_refused_by_name_and_cause_and_the_model_stays(tmp_path, case):
    text, flags, cause = REFUSED[case]
    (tmp_path / "m.json").write_text("earlier")
    result = fit(tmp_path, text, *flags)
    assert result.exit_code == 2
    assert "run.log" in result.stderr
    assert re.search(cause, result.stderr)
    assert (tmp_path / "m.json").read_text() == "earlier"


def test_partial_keeps_the_finished_rows_but_no_wrong_ones(tmp_path):
    result = fit(tmp_path, CUT + FAILURE + log("reduce").replace("0 OK", "1 FAILED"), "--partial")
    assert result.stderr.count("warning") == 2
    assert times(*load(tmp_path / "m.json").curves) == {size: micros(size) for size in SIZES[:4]}


def test_log_cut_anywhere_never_gives_a_wrong_time():
    text, chance = log(ranks=2), random.Random(1)
    for end in chance.sample(range(text.index("  float"), len(text)), 150):
        for sweep in sweeps(text[:end], partial=True):
            assert times(sweep).items() <= EXPECTED.items()


def test_log_does_not_command_the_terminal(tmp_path):
    result = fit(tmp_path, CUT + FAILURE.replace("system", "\x1b]0;title\x07"), "--partial")
    assert r"\x1b]0;title\x07" in result.stderr


def test_log_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_BYTES", 1024)
    assert "run.log is larger than the limit of 1 KiB" in fit(tmp_path, log()).stderr


def test_old_logs_of_several_collectives_fit_together_and_from_standard_input(tmp_path):
    (tmp_path / "a.log").write_text(log("all_gather", old=True))
    arguments = ["fit", f"allgather={tmp_path}/a.log", "-", "--collective", "all_reduce", "-o", f"{tmp_path}/m.json"]
    assert CliRunner().invoke(command, arguments, input=log(old=True)).exit_code == 0
    assert [curve.collective for curve in load(tmp_path / "m.json").curves] == ["all_reduce", "all_gather"]


@pytest.mark.parametrize("output", ["run.log", "other.log"])
def test_model_never_replaces_a_log(tmp_path, output):
    (tmp_path / output).write_text(log())
    assert fit(tmp_path, log(), "-o", str(tmp_path / output)).exit_code == 2
    assert (tmp_path / output).read_text() == log()


public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public logs")


@public
@pytest.mark.parametrize(
    ("name", "collective", "curves", "layout", "size", "time"),
    [
        ("a100x8_all_gather_old", "all_gather", 1, (8, 8), 32, 35.03),
        ("a100x8_all_reduce_old", "all_reduce", 1, (8, 8), 2**33, 63896),
        ("a100x8_alltoall_old", "all_to_all", 1, (8, 8), 64, 86.83),
        ("a100x8_broadcast_old", "broadcast", 1, (8, 8), 4, 33.96),
        ("efa_all_reduce_indented_nodevices", "all_reduce", 1, (16, None), 2**30, 4556.5),
        ("efa_x16_all_reduce_mpirun_info", "all_reduce", 1, (16, 8), 8, 179.1),
        ("efa_x2_all_reduce_mpirun_info", "all_reduce", 1, (2, 1), 2**20, 583.4),
        ("h100x80_five_collectives_2.17", "sendrecv", 5, (80, 8), 2**34, 1128428),
        ("h100x8_five_collectives_2.17", "all_gather", 5, (8, 8), 2**25, 123.25),
    ],
)
def test_public_log_fits_as_pasted(tmp_path, name, collective, curves, layout, size, time):
    flags = ["--collective", collective] * (curves == 1)
    assert fit(tmp_path, (PUBLIC / f"{name}.log").read_text(), *flags).exit_code == 0
    model = load(tmp_path / "m.json")
    assert [(curve.ranks, curve.ranks_per_host) for curve in model.curves] == [layout] * curves
    assert model.predict(collective, layout[0], size).seconds == pytest.approx(time / 1e6)


@public
def test_public_failed_run_is_refused_with_its_cause(tmp_path):
    assert "remote process exited" in fit(tmp_path, (PUBLIC / "h100_failed_run.log").read_text()).stderr
