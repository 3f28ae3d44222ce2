"""A torch that differs from those the adapter knows."""

import sys

import pytest
from watched import forked, tasks_of, watch

from rankwatch import Versions

JOINS = """
import torch.distributed as dist
{before}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
{after}
dist.barrier()
dist.destroy_process_group()
"""
NEW_OP = """
import torch
library = torch.library.Library("c10d", "FRAGMENT")
library.define("novel_(Tensor[] tensors, __torch__.torch.classes.c10d.ProcessGroup process_group) -> ()")
library.impl("novel_", lambda tensors, group: print("it ran"), "CPU")
"""


def test_unknown_op_is_an_opaque_call_with_one_warning(tmp_path, each_recorder):
    calls = "for size in (1, 2): torch.ops.c10d.novel_([torch.ones(size)], dist.group.WORLD.boxed())"
    run = watch(tmp_path, [sys.executable, "-c", JOINS.format(before=NEW_OP, after=calls)])
    assert (run.status, run.verdict["cause"], run.out.count("it ran")) == (0, "none", 2)
    assert len(run.warnings) == 1 and "c10d::novel_" in run.warnings[0]
    assert [(task.op, task.seq) for task in tasks_of(run, rank=0)[1:-1]] == [*[("c10d::novel_", 0)] * 2, ("barrier", 1)]


@pytest.mark.parametrize(
    ("supported", "said", "cause"),
    [((99, 0), "is too old", "unknown"), ((1, 0), "is too new", "none")],
)
def test_unsupported_release_gets_one_line_from_all_ranks(tmp_path, supported, said, cause):
    (tmp_path / "sitecustomize.py").write_text(
        f"from rankwatch_torch import VERSIONS\nvars(VERSIONS).update(oldest={supported}, newest={supported})"
    )
    (tmp_path / "job.py").write_text(
        "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()"
    )
    run = watch(tmp_path, forked(2, tmp_path / "job.py"), env={"PYTHONPATH": str(tmp_path)})
    assert (run.status, run.verdict["cause"]) == (0, cause)
    assert len(run.warnings) == 1 and said in run.warnings[0]


@pytest.mark.parametrize(
    ("version", "parsed"), [("2.9.0a0+50eac811a6.nv25.09", (2, 9)), ("2.16.0.dev20260901+cu130", (2, 16))]
)
def test_version_of_a_vendors_build_is_read(version, parsed):
    assert Versions.parse(version) == parsed
