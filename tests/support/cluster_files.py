"""A simulated snapshot as the files that its nodes' watchers would have left in the exchange."""

from dataclasses import replace

from rankwatch.watch.cluster import excerpts, messages
from rankwatch.watch.cluster.detail import Packer
from rankwatch.watch.cluster.messages import Parcel, Part, Summary
from rankwatch.watch.cluster.shared_folder import SharedFolder


def write_run(folder, snapshot):
    exchange, packer, hosts = SharedFolder(folder / "exchange"), Packer(), {}
    for rank, state in snapshot.ranks.items():
        hosts.setdefault(state.host, {})[rank] = state
    for host, states in hosts.items():
        own, now = replace(snapshot, ranks=states), snapshot.now
        is_falling = any(state.history.failed or (state.ending and state.ending.abnormal) for state in states.values())
        part = Part(
            *(1, "simulation", snapshot.size, "", 0.0, now, tuple(map(excerpts.brief, states.values())), 1, 1),
            excerpts.marks(own),
            is_troubled=is_falling or any(excerpts.is_stuck(own, state) for state in states.values()),
            is_falling=is_falling,
        )
        detail = excerpts.detail(own, (), timed=True)._replace(sources=snapshot.sources if 0 in states else {})
        parcel = Parcel(1, 1, now, packer.pack(detail))
        exchange.put(f"1/parcels/{host}-1", messages.encode(parcel))
        exchange.put(f"1/nodes/{host}", messages.encode(Summary(host, host, sent_at=now, parts=(part,))))
