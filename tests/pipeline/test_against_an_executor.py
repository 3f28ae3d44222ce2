"""The checker and the timeline beside naive versions of themselves, on random schedules."""

import os
from collections import Counter
from random import Random

import pytest
from random_schedules import COMPUTING, Executor, mutated, placement, spelled, valid

from rankwatch_pipeline import check, load, timeline

SEEDS = range(int(os.environ.get("SEEDS", 12)))


def generated(random):
    owners, microbatches = placement(random, random.randint(1, 4)), random.randint(1, 4)
    return valid(random, owners, microbatches, comms=random.random() < 0.5), len(owners), microbatches


def test_checker_agrees_with_the_executor_on_every_mutation():
    outcomes, codes = Counter(), set()
    for seed in range(10 * len(SEEDS)):
        random = Random(seed)
        rows, stages, microbatches = generated(random)
        assert Executor(rows, stages, microbatches).outcome() == "valid", seed
        unsized = check(spelled(rows))
        assert unsized.ok and (unsized.schedule.stages, unsized.schedule.microbatches) == (stages, microbatches), seed
        for _ in range(15):
            changed = mutated(random, rows, stages, microbatches)
            if not any(map(any, changed)):
                continue
            outcome = Executor(changed, stages, microbatches).outcome()
            result = check(spelled(changed), stages=stages, microbatches=microbatches)
            found = {error.code for error in result.errors}
            assert result.ok == (outcome == "valid"), (seed, outcome, str(result), spelled(changed))
            assert found != {"cycle"} or outcome == "stuck", (seed, str(result))
            outcomes[outcome] += 1
            codes |= found
            for error in result.errors:
                if error.action and error.step < len(row := result.schedule.row(error.rank)):
                    assert error.action in row[error.step], (seed, error)
    assert min(outcomes[outcome] for outcome in ("valid", "wrong", "stuck")) >= len(SEEDS), outcomes
    assert codes == {"range", "placement", "duplicate", "missing", "order", "pairing", "cycle"}


@pytest.mark.parametrize("seed", SEEDS)
def test_timeline_is_that_of_starting_each_action_as_soon_as_it_can(seed):
    random = Random(seed)
    rows, stages, microbatches = generated(random)
    costs = {kind: random.randint(1, 9) for kind in COMPUTING}
    comms = Executor(rows, stages, microbatches).comms
    queues = [[(action,) for cell in row for action in cell] if comms else [*filter(None, row)] for row in rows]
    clocks, ready_at = [0] * len(rows), {}
    while any(queues):
        for rank, queue in enumerate(queues):
            cell = queue[0] if queue else ()
            inputs = [
                (s - 1, "F", n) if kind == "F" else (s + 1, "B", n) for s, kind, n in cell if kind in tuple("FBI")
            ]
            inputs = [(s, way, n) for s, way, n in inputs if 0 <= s < stages]
            if cell and all(one in ready_at for one in inputs):
                clocks[rank] = max([clocks[rank], *map(ready_at.get, inputs)]) + sum(costs.get(a[1], 0) for a in cell)
                for stage, kind, n in queue.pop(0):
                    way = {"F": "F", "B": "B", "I": "B", "SEND_F": "F", "SEND_B": "B"}.get(kind)
                    is_sent_later = any(((stage, f"SEND_{way}", n),) == later for later in queue)
                    if not is_sent_later:
                        ready_at[stage, way, n] = clocks[rank]
    ours = timeline(spelled(rows), costs)
    busy = [sum(costs.get(kind, 0) for cell in row for _, kind, _ in cell) for row in rows]
    assert ours.duration == max(clocks)
    assert ours.bubbles == pytest.approx([1 - own / max(clocks) for own in busy])


@pytest.mark.parametrize("seed", SEEDS)
def test_schedule_that_is_written_reads_back_the_same(tmp_path, seed):
    schedule = load(spelled(generated(Random(seed))[0]))
    (tmp_path / "out.csv").write_text(schedule.to_csv())
    assert load(tmp_path / "out.csv") == schedule
