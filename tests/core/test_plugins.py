import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from watched import KILL, environment, rankwatch, watch

from rankwatch import hookimpl
from rankwatch.plugins import TOOLS, Plugins


def test_rank_plugin_sees_each_task_issued_and_finished(tmp_path):
    source = """
    @hookimpl
    def rankwatch_group_created(group): print(group.name, group.members)
    @hookimpl
    def rankwatch_task_issued(task): print(task.op, task.seq, task.state.value)
    @hookimpl
    def rankwatch_task_finished(task): print(task.op, task.seq, task.state.value)
    """
    plugin = toys.install_plugin(tmp_path / "plugin", "rankwatch", source)
    run = watch(tmp_path, toys.job(tmp_path, "toy.collective('barrier')", ranks=1), env=toys.env(plugin))
    expected = ["default (0,)", "init 1 issued", "init 1 finished", "barrier 2 issued", "barrier 2 finished"]
    assert run.out.splitlines() == expected


def test_tool_plugin_adds_a_cause_a_report_an_action_and_a_command(tmp_path):
    source = """
    import click
    @hookimpl
    def rankwatch_diagnose(snapshot): return Verdict("odd", "an odd size") if snapshot.size % 2 else None
    @hookimpl
    def rankwatch_report(verdict): return Report("../cause.txt", verdict.cause)
    @hookimpl
    def rankwatch_verdict(verdict, folder): (folder / "acted").write_text(str(verdict.final))
    @hookimpl
    def rankwatch_command(): return click.Command("hello", callback=lambda: print("hello"))
    """
    env = toys.env(toys.install_plugin(tmp_path / "plugin", TOOLS, source))
    run = watch(tmp_path, toys.job(tmp_path, toys.HEALTHY), env=env)
    assert run.verdict["cause"] == (run.folder / "cause.txt").read_text() == "odd"
    assert (run.folder / "acted").read_text() == "True"
    assert rankwatch("hello", env=environment(**env)).stdout == "hello\n"


def test_example_plugin_lists_the_culprits_host(tmp_path):
    source = (Path(__file__).parents[2] / "examples" / "plugin" / "rankwatch_suspects.py").read_text()
    env = toys.env(toys.install_plugin(tmp_path / "plugin", TOOLS, source))
    run = watch(tmp_path, toys.job(tmp_path, toys.HANGS), *KILL, env=env)
    assert (run.folder / "suspects.txt").read_text() == f"{os.uname().nodename}\n"


def test_plugin_that_is_switched_off_still_offers_its_backend():
    """One rank that fell back to another backend would hang the rest."""
    warnings = []
    plugins = Plugins("rankwatch", warnings.append)
    hooks = {"rankwatch_backend": hookimpl(lambda self: "offer"), "rankwatch_task_issued": hookimpl(lambda self: 1 / 0)}
    plugins.register(type("Adapter", (), {"RANKWATCH_API": 1, **hooks})(), "adapter")
    for _ in range(2):
        plugins.call("rankwatch_task_issued", task=None)
    assert len(warnings) == 1 and "offer" in plugins.call("rankwatch_backend")


def with_hook(hook, *implementations, warn=pytest.fail):
    """Plugins that are asked in the order given."""
    plugins = Plugins(TOOLS, warn)
    for number, implementation in enumerate(reversed(implementations)):
        plugins.register(type("Plugin", (), {"RANKWATCH_API": 1, hook: hookimpl(implementation)})(), f"p{number}")
    return plugins


def test_firstresult_hook_skips_a_broken_plugin_and_asks_none_after_the_first_answer():
    warnings = []
    answers = (lambda self: None, lambda self: 1 / 0, lambda self: "first", lambda self: pytest.fail("it was asked"))
    plugins = with_hook("rankwatch_open_exchange", *answers, warn=warnings.append)
    assert plugins.call("rankwatch_open_exchange") == ["first"]
    assert len(warnings) == 1 and "ZeroDivisionError" in warnings[0]


def test_other_hooks_gather_every_answer():
    plugins = with_hook("rankwatch_diagnose", lambda self: "first", lambda self: None, lambda self: "last")
    assert plugins.call("rankwatch_diagnose") == ["first", "last"]


def test_error_in_creating_a_group_is_raised_and_no_other_plugin_is_tried():
    plugins = with_hook("rankwatch_create_group", lambda self: 1 / 0, lambda self: pytest.fail("it was asked"))
    with pytest.raises(ZeroDivisionError):
        plugins.call("rankwatch_create_group")


def test_listing_names_built_in_plugins_and_says_why_one_is_off(tmp_path):
    env = environment(**toys.env(toys.install_plugin(tmp_path, "rankwatch", "RANKWATCH_API = 99")))
    found = {plugin["name"]: plugin for plugin in json.loads(rankwatch("plugins", "--json", env=env).stdout)["plugins"]}
    assert found["rule-deadlock"]["hooks"] == ["rankwatch_diagnose"]
    assert "RANKWATCH_API is 99" in found["extra"]["error"] and not found["toy"]["error"]
    assert "OFF: failed to load" in rankwatch("plugins", env=env).stdout


@pytest.mark.parametrize(
    "hooks",
    [
        {"rankwatch_misspelt": hookimpl(lambda self: None)},
        {"rankwatch_diagnose": hookimpl(lambda self, unknown_argument: None)},
        {"rankwatch_diagnose": hookimpl(wrapper=True)(lambda self, snapshot: (yield))},
    ],
)
def test_plugin_with_a_bad_hook_does_not_take_the_next_one_with_it(hooks):
    warnings = []
    plugins = Plugins(TOOLS, warnings.append)
    plugins.register(type("Bad", (), {"RANKWATCH_API": 1, **hooks})(), "bad")
    good = {"RANKWATCH_API": 1, "rankwatch_diagnose": hookimpl(lambda self, snapshot: snapshot)}
    plugins.register(type("Good", (), good)(), "good")
    assert plugins.call("rankwatch_diagnose", snapshot=7) == [7]
    assert len(warnings) == 1 and "plugin bad" in warnings[0]


def test_a_rank_imports_no_api_until_it_asks_and_then_finds_every_name():
    code = """
import sys, rankwatch.record.attach
assert not {"rankwatch.comm", "rankwatch.snapshot"} & sys.modules.keys()
assert set(rankwatch.__all__) <= set(dir(rankwatch)) and rankwatch.backend.Offer and not hasattr(rankwatch, "nothing")
from rankwatch import *
print(init.__module__, Verdict.__module__)
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert said.split() == ["rankwatch.comm.world", "rankwatch.verdict"]
