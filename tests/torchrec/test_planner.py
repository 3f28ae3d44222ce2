"""With TorchRec's real planner, which plans for GPUs without having any."""

import copy
import pickle

import pytest
import torch
from click.testing import CliRunner
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import BasicCommsBandwidths, CollectiveType, GeneralizedCommsBandwidth

from rankwatch_bench.cli.model import model as command
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import Curve, Fitted, NotMeasured, Prediction, stored
from rankwatch_torchrec import load

ALL_TO_ALL, ALL_REDUCE = CollectiveType.ALL_TO_ALL, CollectiveType.ALL_REDUCE
DEFAULT = BasicCommsBandwidths()
ROWS, WIDTH, BATCH = (1_000, 10_000, 100_000, 1_000_000), 128, 512


def curve(collective, ranks, per_host, gigabytes, latency=0.0, largest=30):
    points = tuple((2**power, latency + 2**power / gigabytes / 1e9) for power in range(largest + 1))
    return Curve(collective, ranks, per_host, points)


@pytest.fixture
def saved(tmp_path):
    def save(*curves):
        stored.write(Fitted(curves), tmp_path / "model.json")
        return str(tmp_path / "model.json")

    return save


def tables():
    configs = [
        EmbeddingBagConfig(name=f"t{rows}", num_embeddings=rows, embedding_dim=WIDTH, feature_names=[f"f{rows}"])
        for rows in ROWS
    ]
    return torch.nn.ModuleDict({"bags": EmbeddingBagCollection(configs, device=torch.device("meta"))})


def topology(bandwidths, ranks=16):
    return Topology(ranks, "cuda", local_world_size=8, generalized_comms_bandwidths=bandwidths)


def plan(bandwidths):
    planner = EmbeddingShardingPlanner(topology(bandwidths), batch_size=BATCH)
    shardings = planner.plan(tables(), [EmbeddingBagCollectionSharder()]).plan["bags"]
    return {name: (one.sharding_type, one.compute_kernel, one.ranks) for name, one in shardings.items()}


def estimate(bandwidths, sharding, ranks):
    """The planner's milliseconds for a shard of the largest table."""
    constraints = {f"t{rows}": ParameterConstraints(sharding_types=[sharding]) for rows in ROWS}
    enumerator = EmbeddingEnumerator(topology(bandwidths, ranks), BATCH, constraints)
    options = enumerator.enumerate(tables(), [EmbeddingBagCollectionSharder()])
    return next(option for option in options if option.name == f"t{ROWS[-1]}").shards[0].perf


def test_empty_model_gives_the_default_plan(saved):
    bandwidths = load(saved())
    assert isinstance(bandwidths, GeneralizedCommsBandwidth)
    assert plan(bandwidths) == plan(None)
    assert (bandwidths.intra_host_bw, bandwidths.inter_host_bw) == (DEFAULT.intra_host_bw, DEFAULT.inter_host_bw)


def test_plan_replicates_the_tables_where_all_reduce_is_the_fast_collective(saved):
    def replicated(all_reduce, others):
        names = ("all_to_all", "all_gather", "reduce_scatter")
        curves = [curve(name, *layout, others) for name in names for layout in ((16, 8), (8, 8), (2, 1))]
        shardings = plan(load(saved(curve("all_reduce", 16, 8, all_reduce), *curves)))
        assert shardings != plan(None)
        return sum(sharding == "data_parallel" for sharding, _, _ in shardings.values())

    assert replicated(all_reduce=0.01, others=300) == 0
    assert replicated(all_reduce=300, others=0.01) == len(ROWS)


@pytest.mark.parametrize("ranks", [8, 16, 24, 64])
def test_planners_time_for_an_all_reduce_is_the_measured_one(saved, ranks):
    slow, fast = (estimate(load(saved(curve("all_reduce", ranks, 8, rate))), "data_parallel", ranks) for rate in (1, 2))
    # The difference leaves out the optimizer's time, which TorchRec counts in with the all-reduce.
    size = ROWS[-1] * WIDTH * 4
    assert slow.bwd_comms - fast.bwd_comms == pytest.approx((size / 1e9 - size / 2e9) * 1000)


def test_planners_time_for_an_all_to_all_is_the_measured_one(saved):
    perf = estimate(load(saved(curve("all_to_all", 16, 8, 40))), "table_wise", 16)
    assert perf.fwd_comms == pytest.approx(BATCH * 16 * WIDTH * 4 / 40e9 * 1000)


@pytest.mark.parametrize("size", [2**20, "1M", {"alltoall": "1MiB"}, {ALL_TO_ALL: 2**20}], ids=str)
def test_bandwidth_is_read_at_the_message_size(saved, size):
    bandwidths = load(saved(curve("all_to_all", 8, 8, 100, latency=1e-3)), message_size=size)
    assert bandwidths.get_bw(8, 8, ALL_TO_ALL) == pytest.approx(2**20 / (1 + 2**20 / 1e8))


@pytest.mark.parametrize("size", [0, -1, "big", None, {"broadcast": 1}], ids=str)
def test_bad_message_size_is_refused_by_name(saved, size):
    with pytest.raises(BadInput, match="message_size"):
        load(saved(), size)


@pytest.mark.parametrize(
    ("measured", "asked"),
    [
        (curve("all_gather", 16, 8, 90), (8, 16)),
        (curve("all_to_all", 8, 8, 300), (8, 16)),
        (curve("all_to_all", 16, 8, 90), (8, 8)),
        (curve("all_to_all", 16, 8, 90), (1, 2)),
        (curve("all_to_all", 16, 8, 90, latency=1e-4, largest=10), (8, 16)),
    ],
    ids=["collective", "between hosts", "within a host", "ranks per host", "latency alone"],
)
def test_what_was_not_measured_keeps_the_default_and_says_so_once(saved, caplog, measured, asked):
    bandwidths = load(saved(measured))
    assert {bandwidths.get_bw(*asked, ALL_TO_ALL) for _ in range(2)} == {DEFAULT.get_bw(*asked, ALL_TO_ALL)}
    assert caplog.text.count("keeps the default") == 1


def test_more_hosts_than_measured_are_extrapolated_aloud(saved, caplog):
    assert load(saved(curve("all_to_all", 16, 8, 90))).get_bw(8, 32, ALL_TO_ALL) == pytest.approx(60e6, rel=1e-3)
    assert "is extrapolated: the number of ranks is above" in caplog.text


def test_users_default_fills_the_gaps(saved):
    bandwidths = load(saved(curve("all_to_all", 8, 8, 300)), default=BasicCommsBandwidths(inter_host_bw=7.0))
    assert (bandwidths.get_bw(8, 16, ALL_TO_ALL), bandwidths.inter_host_bw) == (7, 7)
    assert bandwidths.intra_host_bw == pytest.approx(300e6)


def test_users_own_model_reaches_the_planner():
    class Wire:
        def predict(self, collective, ranks, size, ranks_per_host=None):
            if collective != "all_to_all":
                raise NotMeasured(collective)
            return Prediction(size / 1e7)

    bandwidths = load(Wire())
    assert (bandwidths.get_bw(8, 16, ALL_TO_ALL), bandwidths.inter_host_bw) == pytest.approx((1e4, 1e4))
    assert bandwidths.get_bw(8, 16, ALL_REDUCE) == DEFAULT.get_bw(8, 16, ALL_REDUCE)
    assert plan(bandwidths) != plan(None)


def test_topology_can_be_copied_sent_and_printed(saved):
    original = topology(load(saved(curve("all_to_all", 16, 8, 90))))
    for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert twin.inter_host_bw == pytest.approx(90e6)
        assert "all_to_all 64 MiB" in repr(twin)


def test_log_of_nccl_tests_reaches_the_planner_as_algorithm_bandwidth(tmp_path):
    lines = ["# Collective test starting: alltoall_perf"]
    lines += [f"#  Rank {rank} Group 0 Pid 7 on host{rank // 8} device {rank % 8} [0x07] GPU" for rank in range(16)]
    lines += ["67108864 1048576 float none -1 2097.15 32.00 30.00 0", "# Out of bounds values : 0 OK"]
    path = str(tmp_path / "model.json")
    assert CliRunner().invoke(command, ["fit", "-", "-o", path], input="\n".join(lines)).exit_code == 0
    milliseconds = estimate(load(path), "table_wise", 16).fwd_comms
    assert milliseconds == pytest.approx(2.09715 * BATCH * 16 * WIDTH * 4 / 67108864)


def test_missing_model_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.json cannot be read"):
        load(tmp_path / "absent.json")
