"""How many ranks a table of nccl-tests ran on, and on how many hosts."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import partial

from rankwatch.backend import IN_PARTS, bus_factor
from rankwatch_bench.collectives import WIDTHS
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model.curve import MOST_RANKS
from rankwatch_bench.model.sweep import FitOptions, canonical
from rankwatch_bench.model.tables import ListedDevice, Table

_ANY = range(1, MOST_RANKS + 1)


def find(where: str, table: Table, collective: str, *, is_named: bool, options: FitOptions) -> tuple[int, int | None]:
    """The ranks, and those per host if known. The log says, and busbw over algbw checks that or stands in for it."""
    devices = sorted({device.rank: device for device in table.devices}.values(), key=lambda device: device.rank)
    # With NCCL_TESTS_SPLIT the table is that of the first rank's group.
    members = [device for device in devices if device.group == devices[0].group]
    # A gap in the ranks means that someone shortened the list, but `rankwatch bench` lists a group's ranks alone.
    is_group = len(members) < len(devices) or "slowest" in table.columns
    listed = devices[-1].rank + 1 if devices and not is_group else len(members)
    low, high = _factor(table, collective)
    factor = partial(bus_factor, collective)
    fitting = _ANY[bisect_left(_ANY, low, key=factor) : bisect_right(_ANY, high, key=factor)]
    if (table.has_more_devices or listed % table.gpus_of_a_thread) and fitting == _ANY:
        listed = 0
    signs = list(filter(None, (_the_one(table.nccl_ranks), _parts(table, collective), listed)))
    stated = next((count for count in signs if count in fitting), signs[0] if signs else 0)

    if stated in fitting:
        ranks = stated
    elif options.ranks and options.ranks in fitting:
        ranks = options.ranks
    elif len(fitting) == 1 and fitting[0] > stated and (is_named or not stated):
        ranks = fitting[0]
        options.warn(f"{where} lists {listed or 'no'} devices. busbw over algbw shows that it ran on {ranks} ranks")
    elif low > high and (stated or options.ranks):
        ranks = stated or options.ranks or 0
        options.warn(f"{where}: busbw over algbw differs from row to row, so its {ranks} ranks are not checked")
    else:
        raise BadInput(_why_unknown(where, collective, (low + high) / 2, fitting, stated, is_named, options.ranks))
    per_host = _per_host(members, ranks) or max(table.nccl_per_host, default=0) or options.ranks_per_host
    return ranks, min(per_host, ranks) if per_host else None


def _the_one(counts: set[int]) -> int | None:
    return min(counts) if len(counts) == 1 else None


def _parts(table: Table, collective: str) -> int | None:
    """Where the buffer has a part for each rank, `count` is that of one part."""
    if collective not in IN_PARTS:
        return None
    shares = {row.size / part for row in table.rows if (part := row.count * WIDTHS.get(canonical(row.dtype), 0))}
    return _the_one({int(share) for share in shares}) if all(share > 1 and not share % 1 for share in shares) else None


def _per_host(members: Sequence[ListedDevice], ranks: int) -> int | None:
    hosts = defaultdict(list)
    for device in members:
        hosts[device.host].append(device.number)
    # Hosts share a name in containers, and where people hide the names. Their devices' numbers then start again.
    counts = [len(set(numbers)) if len(set(numbers)) > 1 else len(numbers) for numbers in hosts.values()]
    # A list that someone shortened still shows a whole host if it goes on to the next without a gap.
    unbroken = {device.host for place, device in enumerate(members) if device.rank == place}
    return max(counts) if len(members) == ranks or (len(members) < ranks and len(unbroken) > 1) else None


def _why_unknown(
    where: str, collective: str, factor: float, fitting: range, listed: int, is_named: bool, given: int | None
) -> str:
    seen = f"{where}: its bus bandwidth is {factor:.3g} times its algorithm bandwidth"
    if not fitting:
        return f"{seen}, which {collective} never gives. {'Was it edited?' if is_named else 'Check --collective'}"
    last = " or more" if fitting[-1] == MOST_RANKS else f" to {fitting[-1]}" if len(fitting) > 1 else ""
    means = f"{seen}, which for {collective} means {fitting[0]}{last} ranks"
    if given:
        return f"{means}, not the {given} of --ranks"
    if listed:
        return f"{means}, but it shows {listed}. {'Pass' if is_named else 'Check --collective, or pass'} --ranks"
    return f"{where} has no whole list of devices, and its bandwidths fit {fitting[0]}{last} ranks. Pass --ranks"


def _factor(table: Table, collective: str) -> tuple[float, float]:
    """Bounds on the bus factor that the printed digits of every row allow."""
    timings = [(row.size, timing) for row in table.rows for timing in row.timings]
    low, high = _ratio([(_rounded(timing.busbw), _rounded(timing.algbw)) for _, timing in timings])
    if low <= 1 <= high and collective in ("all_gather", "reduce_scatter"):
        # Old versions put the factor into these two's algbw as well.
        per_unit = 1e-9 / table.time_unit
        times = [(size * per_unit, _rounded(timing.time), timing) for size, timing in timings]
        rates = [(_rounded(one.busbw), (size / most, size / least)) for size, (least, most), one in times if least]
        return _ratio(rates)
    return low, high


def _ratio(pairs: list[tuple[tuple[float, float], tuple[float, float]]]) -> tuple[float, float]:
    low = max((above[0] / below[1] for above, below in pairs if below[1]), default=0.0)
    high = min((above[1] / below[0] for above, below in pairs if below[0]), default=math.inf)
    return low, high


def _rounded(cell: str) -> tuple[float, float]:
    """The least and the most that would be printed so."""
    half = 0.5001 * 10.0 ** int(Decimal(cell).as_tuple().exponent)
    return max(float(cell) - half, 0.0), float(cell) + half
