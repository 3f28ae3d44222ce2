"""`rankwatch bench` and `rankwatch replay`, with their JSON."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from watched import RANKWATCH, unwatched

TRACES = Path(__file__).parents[3] / "shared" / "data" / "et"
needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="needs ../shared")


def command(scratch, name, flags, *, launcher=(), env=None):
    """In a process of its own, which must leave none behind."""
    file = scratch / "results.json"
    file.unlink(missing_ok=True)
    run = unwatched(scratch, [*launcher, *RANKWATCH, name, "--json", file, "-T", "30", *flags.split()], env=env)
    assert not run.leftovers and "Traceback" not in run.err
    return SimpleNamespace(status=run.status, out=run.out, err=run.err, json=_loaded(file))


def in_process(scratch, capfd, *arguments):
    """For what starts no rank."""
    from rankwatch.cli.main import main

    file = scratch / "results.json"
    file.unlink(missing_ok=True)
    name, *flags = map(str, arguments)
    with pytest.raises(SystemExit) as ended, mock.patch("sys.argv", ["rankwatch", name, "--json", str(file), *flags]):
        main()
    out, err = capfd.readouterr()
    return SimpleNamespace(status=ended.value.code or 0, out=out, err=err, json=_loaded(file))


def assert_all_right(run, collectives):
    assert run.status == 0 and run.json["complete"]
    assert {row["collective"] for row in run.json["results"]} == set(collectives)
    assert all(row["wrong"] == 0 and row["seconds"] > 0 for row in run.json["results"])


def _loaded(file):
    return json.loads(file.read_text()) if file.exists() else None
