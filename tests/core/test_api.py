"""The API in real ranks, on the example backend: its hooks, its verdicts, and watching from inside."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from watched import (
    API_JOB,
    KILL,
    LIMIT,
    SUPPORT,
    assert_fault,
    assert_healthy,
    environment,
    rankwatch,
    unwatched,
    watch,
)

EXAMPLES = Path(__file__).parents[2] / "examples"


def launched(*arguments, ranks=3):
    return [sys.executable, SUPPORT / "launcher.py", ranks, *arguments]


def job(scenario):
    return launched(API_JOB, "folder", scenario)


@pytest.fixture
def env(installed):
    return {"PYTHONPATH": str(installed("backend"))}


def with_plugin(tmp_path, env, source):
    return toys.env(env["PYTHONPATH"], toys.install_plugin(tmp_path / "plugin", "rankwatch", source))


def conformance(folder):
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "-pno:cacheprovider", "--import-mode=importlib"]
    env = environment(PYTHONPATH=str(folder), COLUMNS="200")
    test = EXAMPLES / "backend" / "test_folder.py"
    return subprocess.run([*command, test], env=env, capture_output=True, text=True, timeout=LIMIT, check=False)


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("write-a-backend", "backend/rankwatch_folder"),
        ("write-a-backend", "backend/test_folder"),
        ("write-a-rule", "rule/rankwatch_drift"),
    ],
)
def test_docs_show_the_example_that_is_tested(page, file):
    assert (EXAMPLES / f"{file}.py").read_text() in (EXAMPLES.parent / "docs" / f"{page}.md").read_text()


def test_example_backend_passes_the_kit(installed):
    done = conformance(installed("backend"))
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


def test_kit_fails_a_backend_that_sums_wrongly_and_for_nothing_else(installed, tmp_path):
    source = Path(shutil.copytree(installed("backend"), tmp_path / "wrong"), "folder_backend.py")
    right = "getattr(numpy, self.reduce_op)(parts, 0)"
    source.write_text(source.read_text().replace(right, f"{right} + (self.output.dtype == 'int64')"))
    done = conformance(source.parent)
    (failed,) = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert "[all_reduce]" in failed and "all_reduce sum int64[2, 3]: the tensor holds" in done.stdout


def test_backends_command_shows_what_a_backend_claims(env):
    env = environment(**env)
    (entry,) = json.loads(rankwatch("backends", "folder", "--json", env=env).stdout)["backends"]
    assert (entry["ops"], list(entry["reductions"])) == (["all_reduce", "broadcast", "barrier"], ["sum", "max"])
    assert "Reduce ops  sum, max: int64, float32, float64" in rankwatch("backends", env=env).stdout
    unknown = rankwatch("backends", "nccl", env=env)
    assert unknown.returncode == 2 and "No backend is called nccl. Installed backends: folder" in unknown.stderr


def test_example_rule_finds_ranks_at_different_steps(tmp_path, installed):
    env = toys.env(installed("backend"), installed("rule"))
    run = watch(tmp_path, job("resumes_from_another_step"), env=env)
    assert (run.verdict["cause"], run.verdict["culprits"]) == ("drift", [2])
    assert "[step=500]" in run.err
    assert_healthy(watch(tmp_path, job("healthy"), env=env))


@pytest.mark.parametrize("watched", [watch, unwatched])
def test_plugin_sees_groups_and_tasks_and_may_make_the_group(tmp_path, env, watched):
    source = """
    @hookimpl
    def rankwatch_create_group(backend, group):
        print("making", group.name)
        made = backend.connect(group)
        made.native = made.native.with_name("mine")
        made.native.mkdir()
        return made
    @hookimpl
    def rankwatch_group_created(group): group.name == "tp" and print("created")
    @hookimpl
    def rankwatch_group_destroyed(group): group.name == "tp" and print("destroyed")
    @hookimpl
    def rankwatch_task_finished(task): task.op == "barrier" and print(task.state.value, dict(task.labels))
    """
    program = """
import rankwatch
with rankwatch.init("folder").subgroup([0], "tp") as group, rankwatch.label(step=1):
    print("declared")
    group.barrier()
    print(group.native.name)
"""
    run = watched(tmp_path, launched("-c", program, ranks=1), env=with_plugin(tmp_path, env, source))
    first, *connecting, finished, native, last = run.out.splitlines()
    assert (first, sorted(connecting)) == ("declared", ["created", "making tp"])
    assert (finished, native, last) == ("finished {'step': 1}", "mine", "destroyed")


def test_error_in_making_a_group_reaches_the_job(tmp_path, env):
    source = "@hookimpl\ndef rankwatch_create_group(group): raise OSError('no fabric')"
    run = unwatched(tmp_path, job("warm_up"), env=with_plugin(tmp_path, env, source))
    assert run.status == 1 and "OSError: no fabric" in run.err and not run.warnings


def test_forked_child_can_neither_use_nor_close_its_parents_groups(tmp_path, env):
    run = watch(tmp_path, job("forks"), *KILL, env=env)
    assert_healthy(run)
    assert len(run.told) == 3 and "left behind by a fork" in run.told[0]["child"]


def test_timeout_without_a_watcher_says_how_to_get_a_verdict(tmp_path, env):
    (told, *_) = unwatched(tmp_path, job("times_out"), env=env).told
    assert (told["is_its_task"], told["verdict"]) == (True, None)
    assert "all_reduce float32[4] sum on group default (ranks 0-2) [step=7] did not finish in 2 s" in told["text"]
    assert "rankwatch.attach()" in told["text"]


def attached(tmp_path, env, scenario, **options):
    return unwatched(tmp_path, job(scenario), env={**env, "ATTACH": json.dumps({"dir": "run", **options})})


def test_attached_job_gets_one_watcher_and_a_verdict_with_labels(tmp_path, env):
    run = attached(tmp_path, env, "skips", on_fault="kill")
    assert_fault(run, "skipped", [1])
    assert [row["labels"] for row in run.verdict["calls"]] == [{"step": 3}] * 2 and "[step=3]" in run.err
    assert run.verdict["coverage"] == {"expected": 3, "seen": 3}


def test_attached_job_that_is_healthy_hears_nothing_and_leaves_nothing(tmp_path, env):
    run = attached(tmp_path, env, "healthy")
    assert (run.status, run.err, run.verdict["cause"], run.leftovers) == (0, "", "none", [])
    assert not list((tmp_path / "tmp").glob("rankwatch*"))


def test_attached_job_blames_the_rank_that_raised_and_not_those_its_launcher_ended(tmp_path, env):
    assert_fault(attached(tmp_path, env, "raises"), "died", [1])


def test_attached_jobs_timeout_carries_the_verdict(tmp_path, env):
    run = attached(tmp_path, env, "times_out")
    assert run.told[0]["verdict"] == ["stalled", [1]] and "time.sleep(600)" in run.told[0]["text"]
    assert_fault(run, "stalled", [1], proven=False)


def test_attach_does_nothing_under_the_wrapper(tmp_path, env):
    assert_healthy(watch(tmp_path, job("healthy"), env={**env, "ATTACH": '{"dir": "other"}'}))
    assert not (tmp_path / "other").exists()
