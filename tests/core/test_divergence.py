"""Which lines explain that two ranks reached different calls."""

import ast

import pytest
from snapshots import FILE, stack

from rankwatch.diagnose import conditions, divergence
from rankwatch.diagnose.messages.divergence import sites as sites_of

CODE = """\
def reduce(x):
    if not dist.is_initialized():
        return x
    try:
        if world_size > 1:
            dist.all_reduce(x)  # call
    except RuntimeError:
        raise
def on_main(function):
    def wrapped(*args):
        if rank == 0:  # main
            function(*args)  # wrapper
def log():
    reduce(loss)  # log
def skips():
    for batch in batches:
        if batch is None:  # empty
            continue
        reduce(batch)  # step
    dist.barrier()  # end
def logs():
    if step % 10 == 0:  # interval
        if rank == 0:  # first
            dist.all_reduce(x)  # logged
    dist.barrier()  # next
def epoch():
    for batch in batches:  # batches
        reduce(batch)  # train
def epochs():
    epoch()  # epoch
    dist.all_reduce(metric)  # metric
"""
NAMES = {n: line.partition("# ")[2] for n, line in enumerate(CODE.splitlines(), 1)}


@pytest.mark.parametrize(
    ("mine", "theirs", "shift", "kind", "sites"),
    [
        ("end", "step call", 0, "skipped", "call step empty"),
        ("logged", "next", 0, "added", "logged first interval"),
        ("wrapper log call", "next", 0, "added", "call log main"),
        ("metric", "epoch train call", 1, "skipped", "call train batches"),
        ("epoch train call", "metric", 0, "overran", "call train batches"),
    ],
    ids=["past a helper's guards", "the test of the rank", "through a decorator", "a batch fewer", "a batch more"],
)
def test_deciding_line_is_among_the_first_three(mine, theirs, shift, kind, sites):
    why = divergence.between({FILE: CODE}, 0, stack(CODE, mine), stack(CODE, theirs), shift)
    assert (why.kind, " ".join(NAMES[site.line] for site in sites_of(why)[:3])) == (kind, sites)


@pytest.mark.parametrize(
    ("test", "uniform", "alone"),
    [
        ("dist.is_available() and dist.get_world_size() > 1", True, False),
        ("len(batch) < args.world_size", False, False),
        ("dist.get_rank() == 0 and verbose", False, True),
        ("accelerator.is_main_process", False, True),
        ("rank == 0 or verbose", False, False),
        ("rank % 2 == 0", False, False),
        ("local_rank == 0", False, False),
    ],
)
def test_what_a_condition_says_of_the_ranks(test, uniform, alone):
    node = ast.parse(test, mode="eval").body
    assert (conditions.is_uniform(node), conditions.admits_one_rank(node)) == (uniform, alone)
