"""`rankwatch bench` on MPI, and on backends that third parties might write."""

import csv
import json
import shutil
import signal
from pathlib import Path

import numpy
import pytest
from commands import assert_all_right, command, in_process
from odd_backends import DELAY
from toys import install_plugin
from watched import RANKWATCH, Run, assert_healthy, watch

from rankwatch.backend import DTYPES, REDUCE_OPS
from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.measure import results, settings
from rankwatch_bench.measure.trial import Sample
from rankwatch_bench.measure.values import PERIOD, Values

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"
SAMPLE = Path(__file__).with_name("samples") / "bench-1.json"


def test_every_collective_is_right_and_its_table_json_csv_and_plot_agree(tmp_path):
    flags = (
        "--backend mpi --nproc 3 --collective all -b 8 -e 64K -f 64 -n 4 -w 1 -r 2 --csv r.csv --plot r.svg --progress"
    )
    run = command(tmp_path, "bench", flags)
    assert_all_right(run, COLLECTIVES)
    rows = run.json["results"]
    assert [row["bytes"] for row in rows if row["collective"] == "all_reduce"] == [8, 512, 32768]
    assert [row["bytes"] for row in rows if row["collective"] == "all_gather"] == [12, 504, 32760]
    factors = {"all_reduce": 4 / 3} | dict.fromkeys(
        ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"), 2 / 3
    )
    table = [line.split() for line in run.out.splitlines() if not line.startswith("#")]
    with open(tmp_path / "r.csv") as file:
        for row, line, cells in zip(rows, table, csv.DictReader(file), strict=True):
            assert row["busbw"] == pytest.approx(
                row["bytes"] / row["seconds"] / 1e9 * factors.get(row["collective"], 1)
            )
            assert row["min"] <= row["p50"] <= row["p90"] <= row["p99"] <= row["max"]
            assert (int(line[0]), float(line[5])) == (
                row["bytes"],
                pytest.approx(row["seconds"] * 1e6, rel=0.01, abs=0.01),
            )
            assert float(cells["seconds"]) == row["seconds"]
    assert "reduce_scatter float32 sum, 3 ranks" in (tmp_path / "r.svg").read_text()
    assert f"/{len(rows)}" in run.err
    stored = json.loads(SAMPLE.read_text())
    assert set(stored) <= set(run.json) and set(stored["results"][0]) <= set(rows[0])


def test_all_dtypes_and_reduce_ops_are_checked_and_those_that_mpi_lacks_are_named(tmp_path):
    run = command(
        tmp_path, "bench", "--backend mpi --nproc 2 --collective reduce_scatter -b 1K -e 1K -n 1 -d all -o all"
    )
    assert_all_right(run, ["reduce_scatter"])
    assert {row["reduce_op"] for row in run.json["results"]} == set(REDUCE_OPS) - {"avg"}
    assert "Passed over, as mpi lacks them:" in run.out and "bfloat16" in run.out


def test_subgroups_are_measured_at_once_under_a_launcher(tmp_path):
    flags = (
        "--backend mpi --collective alltoall,send -b 1K -e 1K -n 2 --group-size 2,4 --strided --group 1-3 --through-api"
    )
    run = command(tmp_path, "bench", flags, launcher=["mpiexec", "-n", "4"])
    assert_all_right(run, ["all_to_all", "send"])
    assert [(row["ranks"], row["groups"], row["bare"]) for row in run.json["results"][::2]] == [
        (3, 1, False),
        (2, 2, False),
        (4, 1, False),
    ]
    assert "Rank  2 Group  0" in run.out.split("Collective test")[3]


def test_the_example_backend_runs_what_it_has(tmp_path):
    folder = install_plugin(tmp_path / "plugins", "rankwatch", (EXAMPLE / "rankwatch_folder.py").read_text())
    shutil.copy(EXAMPLE / "folder_backend.py", folder)
    flags = "--backend folder --nproc 2 --collective all -e 8 -n 2"
    assert_all_right(
        command(tmp_path, "bench", flags, env={"PYTHONPATH": str(folder)}), ["all_reduce", "broadcast", "barrier"]
    )


def test_wrong_element_is_counted_and_fails_the_command(tmp_path, odd_backends):
    run = command(tmp_path, "bench", "--backend wrong --nproc 2 -b 512 -e 2K -n 2", env=odd_backends)
    assert (run.status, [row["wrong"] for row in run.json["results"]]) == (3, [0, 1, 1])
    assert "Out of bounds values : 2 FAILED" in run.out


def test_failed_call_ends_all_ranks_and_keeps_what_was_measured(tmp_path, odd_backends):
    run = command(tmp_path, "bench", "--backend wrong --nproc 2 -b 2K -e 8K -n 2 -c 0", env=odd_backends)
    assert run.status == 1 and "rankwatch: error: rank 0: all_reduce of 4 KiB failed: the link went down" in run.err
    assert not run.json["complete"] and [(row["bytes"], row["wrong"]) for row in run.json["results"]] == [(2048, None)]


def test_time_on_a_device_comes_from_events_though_calls_return_at_once(tmp_path, odd_backends):
    flags = "--backend slowgpu --nproc 2 --collective all_gather,sendrecv,send -e 8 -n 3 -w 1"
    run = command(tmp_path, "bench", flags, env=odd_backends)
    assert_all_right(run, ["all_gather", "sendrecv", "send"])
    assert (run.json["clock"], run.json["device"]) == ("events", "gpu")
    assert all(row["seconds"] >= DELAY * 0.9 for row in run.json["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend mpi -e 64T", "-e: all_reduce of 64 TiB will not fit in memory: rank 0 needs"),
        ("--backend slowgpu -e 2M", "will not fit in memory: rank 0 needs 2 MiB, and gpu:0 Stand-in has 1 MiB free"),
        ("--backend mpi -d bfloat16", "mpi does not support bfloat16"),
        ("--backend mpi --device cuda", "--device cuda: this backend has only cpu"),
    ],
)
def test_what_only_the_ranks_can_refuse_is_said_once(tmp_path, odd_backends, flags, message):
    run = command(tmp_path, "bench", f"--nproc 2 {flags}", env=odd_backends)
    assert (run.status, run.err.count(message), run.json) == (2, 1, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b 1M -e 8", "-b is 1 MiB, which is more than -e"),
        ("-e lots", "'lots' is no size"),
        ("-f nan", "'-f'"),
        ("-i 1 -f 1", "more than 10,000 sizes"),
        ("-n 0", "'-n'"),
        ("-g 8", "Pass --nproc 8"),
        ("-t 1 -z 0 -G 4", "-G 4: calls are not captured"),
        ("-r 2", "-r 2: a group's ranks count from 0 to 1"),
        ("--collective allsum", "'allsum' is no collective"),
        ("-d float7", "'float7' is no dtype"),
        ("--group-size 3", "--group-size 3 does not divide the world's 2 ranks"),
        ("--group 1-5", "--group 1-5: the world's ranks count from 0 to 1"),
        ("--plot r.gif", "--plot r.gif"),
        ("--csv no/such/r.csv", "--csv no/such/r.csv: the folder no/such does not exist"),
        ("--backend nope", "--backend:"),
    ],
)
def test_bad_flag_is_named_before_any_rank_starts(tmp_path, capfd, flags, message):
    run = in_process(tmp_path, capfd, "bench", "--backend", "mpi", "--nproc", "2", *flags.split())
    assert run.status == 2 and message in run.err


def test_ending_the_command_ends_its_ranks(tmp_path):
    flags = "bench --backend mpi --nproc 2 -b 1M -e 1G -n 100000"
    with Run(tmp_path, [*RANKWATCH, *flags.split()], watcher=None) as run:
        run.wait_for("#wrong")
        run.process.send_signal(signal.SIGTERM)
        assert (run.wait().status, run.leftovers) == (143, [])


def test_a_watched_benchmark_raises_no_alarm(tmp_path):
    flags = "bench --backend mpi --nproc 2 --collective all -e 8 -n 2"
    assert_healthy(watch(tmp_path, [*RANKWATCH, *flags.split()]))


def test_row_names_the_slowest_rank_and_takes_medians():
    sweep = settings.Sweep("all_reduce", ((0, 1), (2, 3)), "float32", "sum", -1, (250,))
    samples = [Sample([1, 1, 100]), Sample([2, 2, 2], wrong=4), Sample([6, 6, 6]), Sample([3, 3, 3], wrong=1)]
    flags = type("Flags", (), {"average": 1, "check": True, "iterations": 3})
    row = results.summarise(sweep, 250, samples, ["a", "b", "a", "b"], flags)
    assert (row.bytes, row.seconds, row.wrong, row.slowest_rank, row.max, row.ranks_per_host) == (1000, 3, 5, 2, 100, 1)


@pytest.mark.parametrize("ranks", [2, 7, 300])
def test_sums_and_products_are_exact_in_the_narrowest_dtype_and_miss_no_rank(ranks):
    for reduce_op, reduce in (("sum", numpy.sum), ("product", numpy.prod)):
        values = Values("int8", reduce_op, ranks)
        parts = [values.array(rank, PERIOD + 5) for rank in range(ranks)]
        assert values.wrong("all_reduce", 0, -1, -1, reduce(parts, 0, dtype="int8")) == 0
        assert values.wrong("all_reduce", 0, -1, -1, reduce(parts[:-1], 0, dtype="int8")) > 0


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - {"bfloat16"}))
def test_parts_in_the_wrong_order_are_wrong(dtype):
    values = Values(dtype, "", 2)
    parts = [values.array(rank, 64) for rank in range(2)]
    assert values.wrong("all_gather", 0, -1, -1, numpy.concatenate(parts)) == 0
    assert values.wrong("all_gather", 0, -1, -1, numpy.concatenate(parts[::-1])) > 0
