"""What watchers send each other, on simulated jobs."""

from dataclasses import replace
from random import Random

import pytest
from cluster_files import write_run
from cluster_simulation import SCENARIOS, simulate
from simulation import RULES

from rankwatch import Ending, Raised
from rankwatch.watch import reanalysis
from rankwatch.watch.cluster import codec, messages
from rankwatch.watch.cluster.collector import Collector
from rankwatch.watch.cluster.dump_codec import DumpContent, DumpDecoder, DumpEncoder
from rankwatch.watch.cluster.leader import Leader
from rankwatch.watch.cluster.shared_folder import SharedFolder
from rankwatch.watch.storage.archive import Archive
from rankwatch.watch.storage.folder import Run, UnreadableError
from rankwatch.watch.timings import WatchTimings

TIMINGS = WatchTimings()


def judged(folder, now):
    archive, collector = (
        Archive(folder, Run(), RULES, pytest.fail, TIMINGS),
        Collector(SharedFolder(folder / "exchange"), 1, TIMINGS),
    )
    archive.begin(is_new_run=True)
    leader = Leader(messages.Decision(), archive, RULES, 60.0, TIMINGS, pytest.fail)
    leader.update(collector.collect(now), now, 10.0, collector.damage, last=True)
    archive.drain()
    return leader.verdict


@pytest.mark.parametrize("scenario", ["busy", "skip_dp", "killed_all_abort", "stalled_chains", "order_device", "ring"])
def test_leader_and_analyze_reach_the_verdict_from_the_nodes_files(tmp_path, scenario):
    snapshot = simulate(scenario, 64)
    write_run(tmp_path, snapshot)
    verdict = judged(tmp_path, snapshot.now)
    assert SCENARIOS[scenario].is_met_by(verdict) and verdict.coverage.seen == 64
    assert reanalysis.analyze(tmp_path, RULES) == replace(verdict, attempt="1")


@pytest.mark.parametrize("scenario", ["mismatch_device", "uneven_splits", "killed_all_fail", "stalled_default"])
def test_states_arrive_as_they_were_sent(scenario):
    states = list(simulate(scenario, 48).ranks.values())
    arrived = DumpDecoder().decode(DumpEncoder().encode(DumpContent(states)), 0.0).states
    assert [vars(replace(state, timings=None)) for state in arrived] == [vars(replace(state)) for state in states]


def test_text_that_is_no_utf8_arrives_escaped():
    state = replace(simulate("busy", 48).ranks[0], ending=Ending(1.0, 1, raised=Raised("OSError", "caf\udce9")))
    assert (
        DumpDecoder().decode(DumpEncoder().encode(DumpContent([state])), 2.0).states[0].ending.raised.message
        == r"caf\udce9"
    )


@pytest.mark.parametrize("seed", range(6))
def test_damaged_files_of_a_healthy_job_are_named_and_blame_no_one(tmp_path, seed):
    random, snapshot = Random(seed), simulate("waiting", 64)
    write_run(tmp_path, snapshot)
    path = random.choice(sorted((tmp_path / "exchange" / "1" / ("nodes", "parcels")[seed % 2]).iterdir()))
    data = path.read_bytes()
    path.write_bytes((data[: len(data) // 2], data[:9] + random.randbytes(99), b"RWX\x09")[seed % 3])
    verdict = judged(tmp_path, snapshot.now)
    assert (verdict.cause, verdict.coverage.seen) == ("none", 56) and path.name in verdict.notes[0]


def test_stored_evidence_that_is_cut_short_gets_one_line(tmp_path):
    write_run(tmp_path, snapshot := simulate("skip_dp", 48))
    judged(tmp_path, snapshot.now)
    path = tmp_path / "attempts" / "1" / "nodes.bin"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnreadableError, match=r"nodes\.bin is cut short"):
        reanalysis.analyze(tmp_path, RULES)


def test_message_that_unpacks_past_the_limit_is_refused():
    with pytest.raises(codec.DamagedMessage, match="larger than 16 MB"):
        codec.decode(codec.encode(bytes(codec.LARGEST + 1)), bytes)
