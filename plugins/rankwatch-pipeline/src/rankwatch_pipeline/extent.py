"""How many stages and microbatches a file is meant to have, as it does not say."""

from __future__ import annotations

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.schedule import Actions, Numbers


def stages(actions: Actions, ranks: int) -> int:
    """The likeliest number of stages, which is at least that of the ranks."""
    return _likeliest(actions.stage[actions.kind < kinds.WEIGHT], least=ranks)


def microbatches(actions: Actions, stages: int) -> int:
    """The likeliest number of microbatches."""
    return _likeliest(actions.microbatch[(actions.kind < kinds.WEIGHT) & (actions.stage < stages)], least=1)


def _likeliest(numbers: Numbers, least: int) -> int:
    """The count that leaves the fewest actions missing or out of range. For a valid schedule it is exact.

    So one stray `5F0` is out of range, and does not make stages 2 to 4 go missing.
    """
    if not len(numbers):
        return least
    values, counts = np.unique(numbers, return_counts=True)
    usual = np.median(np.repeat(counts, counts))
    covered = np.concatenate(([0], np.cumsum(np.minimum(counts, usual))))
    candidates = np.append(values[values >= least][::-1] + 1, least)  # a tie goes to the larger
    return int(candidates[np.argmax(2 * covered[np.searchsorted(values, candidates)] - usual * candidates)])
