"""The model that `rankwatch model fit` makes: measured curves, and how they carry over to other ranks."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from rankwatch.backend import bus_factor
from rankwatch_bench import collectives, units
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model.curve import LARGEST_SIZE, MOST_RANKS, Curve
from rankwatch_bench.model.protocol import NotMeasured, Prediction

# nccl-tests rounds a size down to a multiple of the ranks, so `-e 16G` ends a little short of 16 GiB.
_ROUNDING = 1.01
_PAIRWISE = ("send", "sendrecv")
_DIRECT = ("all_to_all", "gather", "scatter")


@dataclass(frozen=True)
class Fitted:
    """A model made of measured curves."""

    curves: tuple[Curve, ...]

    def predict(self, collective: str, ranks: int, size: int, ranks_per_host: int | None = None) -> Prediction:
        """The time of one call, from the nearest curves. `size` is the whole buffer in bytes."""
        collective = collectives.named(collective)
        if not (1 <= ranks <= MOST_RANKS and 0 <= size <= LARGEST_SIZE) or (ranks_per_host or 0) < 0:
            raise BadInput(f"no call has {size} bytes on {layout(ranks, ranks_per_host)}")
        # nccl-tests has no test of a single message.
        if collective == "send" and {curve.collective for curve in self.curves} & set(_PAIRWISE) == {"sendrecv"}:
            ring = self.predict("sendrecv", ranks, size, ranks_per_host)
            return replace(ring, extrapolated=("send is taken to be as slow as sendrecv", *ring.extrapolated))
        curves = self.curves_of(collective)
        # One rank only copies, which says nothing about several, nor they about it.
        curves = [curve for curve in curves if (curve.ranks == 1) == (ranks == 1)]
        if not curves and ranks == 1:
            return Prediction(0.0, ("one rank was not measured, and is taken to need no time",), guessed=True)
        if not curves:
            raise NotMeasured(f"the model has {collective} on one rank only, which sends nothing")

        per_host = min(ranks_per_host, ranks) if ranks_per_host else _usual_per_host(curves, ranks)
        rows, other_links = _over_like_links(curves, ranks, per_host)
        reasons = [other_links] if other_links else []
        logarithm, guessed = 0.0, bool(other_links)
        for row, row_weight in rows:
            by_ranks = {curve.ranks: curve for curve in row}
            wanted = _on_as_many_hosts(row[0], ranks, per_host)
            if not min(by_ranks) <= wanted <= max(by_ranks):
                side, end = ("above", max(by_ranks)) if wanted > max(by_ranks) else ("below", min(by_ranks))
                nearest = layout(end, by_ranks[end].ranks_per_host)
                count = "ranks" if wanted == ranks else "hosts"
                reasons.append(f"the number of {count} is {side} the nearest measured: {nearest}")
            for measured, weight in _between(by_ranks, wanted):
                curve = by_ranks[measured]
                logarithm += row_weight * weight * math.log(_carried_over(curve, ranks, per_host, size))
                reasons += _outside_sizes(curve, size)
                guessed |= curve.lacks_bandwidth_for(size)
                if ranks_per_host and not curve.ranks_per_host:
                    reasons.append(f"the measurement on {curve.ranks} ranks does not say how many shared a host")
        return Prediction(math.exp(logarithm), tuple(dict.fromkeys(reasons)), guessed)

    def curves_of(self, collective: str) -> list[Curve]:
        """A collective's curves. It raises NotMeasured if there are none."""
        found = [curve for curve in self.curves if curve.collective == collective]
        if not found:
            known = ", ".join(dict.fromkeys(curve.collective for curve in self.curves)) or "nothing"
            raise NotMeasured(f"the model has no measurement of {collective}. It has {known}")
        return found


def layout(ranks: int, per_host: int | None) -> str:
    """Ranks and hosts in words, such as `16 ranks, 8 per host`."""
    where = "" if per_host is None else " on one host" if per_host >= ranks else f", {per_host} per host"
    return f"{ranks} rank{'s' * (ranks != 1)}{where}"


def _usual_per_host(curves: Sequence[Curve], ranks: int) -> int | None:
    """As measured on that many ranks, or else hosts as full as the fullest that was measured."""
    exact = [curve for curve in curves if curve.ranks == ranks]
    fullest = max(curve.ranks_per_host or 0 for curve in exact or curves)
    if not exact and any(not curve.ranks_per_host and fullest < min(ranks, curve.ranks) for curve in curves):
        return None
    return min(fullest, ranks) or None


def _over_like_links(
    curves: Sequence[Curve], ranks: int, per_host: int | None
) -> tuple[list[tuple[list[Curve], float]], str | None]:
    """Weighted rows of curves that differ in ranks only, and the reason if they ran over other links.

    Leaving the host changes the bandwidth severalfold, and so does the number of ranks that share its network
    cards, so those choose the curves before the number of ranks does.
    """
    unknown, inside = [], []
    across: dict[int, list[Curve]] = {}
    for curve in curves:
        if curve.ranks_per_host is None:
            unknown.append(curve)
        elif curve.ranks_per_host == curve.ranks:
            inside.append(curve)
        else:
            across.setdefault(curve.ranks_per_host, []).append(curve)
    if per_host is None:
        return [(unknown, 1.0)], None
    like = inside if per_host == ranks else across.get(per_host, [])
    if any(curve.ranks == ranks for curve in unknown) and all(curve.ranks != ranks for curve in like):
        return [(unknown, 1.0)], None
    if like:
        return [(like, 1.0)], None
    if not across and unknown:
        return [(unknown, 1.0)], "no measurement is known to have run over the same links"
    if not across:
        return [(inside, 1.0)], "traffic between hosts was not measured, and is taken to be as fast as within one"
    rows = [(across[measured], weight) for measured, weight in _between(across, per_host)]
    if per_host == ranks:
        return rows, "one host alone was not measured, and is taken to be as slow as several"
    if len(rows) == 1:
        return rows, f"{per_host} per host was not measured; the nearest is {rows[0][0][0].ranks_per_host}"
    return rows, None


def _between(measured: Collection[int], wanted: float) -> list[tuple[int, float]]:
    """The nearest on each side, with weights on a logarithmic scale."""
    below = max((count for count in measured if count <= wanted), default=0)
    above = min((count for count in measured if count >= wanted), default=0)
    if below == above or not below or not above:
        return [(below or above, 1.0)]
    weight = math.log(wanted / below) / math.log(above / below)
    return [(below, 1 - weight), (above, weight)]


def _carried_over(curve: Curve, ranks: int, per_host: int | None, size: int) -> float:
    """Latency grows with the steps of the algorithm, and the rest with the bytes on the slowest link."""
    seconds = curve.seconds(size)
    if curve.collective in _PAIRWISE or ranks == 1:
        return seconds
    latency = min(curve.seconds(0), curve.least_seconds, seconds)
    steps = math.log(ranks) / math.log(curve.ranks)
    known = per_host and curve.ranks_per_host
    share = _share(curve.collective, ranks, per_host if known else None)
    measured_share = _share(curve.collective, curve.ranks, curve.ranks_per_host if known else None)
    return latency * steps + (seconds - latency) * share / measured_share


def _share(collective: str, ranks: int, per_host: int | None) -> float:
    """How much of the buffer crosses the slowest link. What goes straight to a rank on the same host does not."""
    if collective in _DIRECT and per_host and per_host < ranks:
        return (ranks - per_host) / ranks
    return bus_factor(collective, ranks)


def _on_as_many_hosts(curve: Curve, ranks: int, per_host: int | None) -> float:
    """The ranks that as many hosts would hold, if they were as full as the curve's."""
    if per_host and curve.ranks_per_host and per_host < ranks and curve.ranks_per_host < curve.ranks:
        return ranks * curve.ranks_per_host / per_host
    return ranks


def _outside_sizes(curve: Curve, size: int) -> list[str]:
    # The size asked for is left out, so that many calls share one reason.
    smallest, largest = curve.points[0][0], curve.points[-1][0]
    if curve.collective == "barrier" or smallest / _ROUNDING <= size <= largest * _ROUNDING:
        return []
    if size < smallest:
        return [f"the size is below the smallest measured, {units.size(smallest)}"]
    caveat = ", up to which the time is all latency" if curve.lacks_bandwidth_for(size) else ""
    return [f"the size is above the largest measured, {units.size(largest)}{caveat}"]
