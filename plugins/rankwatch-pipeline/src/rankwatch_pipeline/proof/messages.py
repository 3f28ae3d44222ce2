"""Sends and receives: one of each for all that goes from rank to rank, in the same order on both sides."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.layout import ABSENT, Layout, where
from rankwatch_pipeline.proof.result import Problem


def errors(layout: Layout) -> Iterator[Problem]:
    """The sends and receives that are needless, missing, mistimed or crossed."""
    if layout.schedule.has_comms:
        for check in (_needless, _missing, _mistimed, _crossed):
            yield from check(layout)


def _needless(layout: Layout) -> Iterator[Problem]:
    at, transfers = layout.at, layout.transfers
    for end, actions in (
        ("first stage has none before it", at[[kinds.RECV_F, kinds.SEND_B], 0]),
        ("last stage has none after it", at[[kinds.SEND_F, kinds.RECV_B], -1]),
    ):
        for (action,) in where(actions != ABSENT, actions):
            yield layout.problem(action, "pairing", f"has no peer: the {end}")
    for actions in (transfers.send, transfers.recv):
        needless = transfers.is_local & (actions != ABSENT)
        for action, source, target in where(needless, actions, transfers.source, transfers.target):
            yield layout.problem(action, "pairing", f"has no peer: stages {source} and {target} are on the same rank")


def _missing(layout: Layout) -> Iterator[Problem]:
    for is_send in (True, False):
        transfers = layout.transfers
        own, other = (transfers.send, transfers.recv) if is_send else (transfers.recv, transfers.send)
        computation = transfers.producer if is_send else transfers.consumer
        lacking = transfers.is_remote & (own == ABSENT) & ((computation != ABSENT) | (other != ABSENT))
        for near, peer, source, target, microbatch in where(
            lacking, computation, other, transfers.source, transfers.target, transfers.microbatch
        ):
            send, recv = (kinds.SEND_F, kinds.RECV_F) if source < target else (kinds.SEND_B, kinds.RECV_B)
            name = kinds.spell(source, send, microbatch) if is_send else kinds.spell(target, recv, microbatch)
            action = peer if near == ABSENT else near
            reason = f"its {'send' if is_send else 'receive'}, {name}, is missing"
            if ABSENT not in (near, peer):
                reason += f", so {layout.cite(peer, action)} pairs with another message or with none"
            yield layout.problem(action, "missing", reason)


def _mistimed(layout: Layout) -> Iterator[Problem]:
    producer, send, recv, consumer, *_ = layout.transfers
    remote = layout.transfers.is_remote
    for action, needed in where(remote & layout.precedes(send, producer), send, producer):
        yield layout.problem(action, "order", f"runs before {layout.cite(needed, action)}, whose output it sends")
    for action, needed in where(remote & layout.precedes(consumer, recv), consumer, recv):
        yield layout.problem(action, "order", f"runs before its receive, {layout.cite(needed, action)}")


def _crossed(layout: Layout) -> Iterator[Problem]:
    """A message carries no name: the nth send from one rank to another fills the nth receive.

    One that lacks an end is left out, or else each after it would be reported too.
    """
    transfers = layout.transfers
    sender, receiver = layout.owner[transfers.source], layout.owner[transfers.target]
    whole = transfers.is_remote & (transfers.send != ABSENT) & (transfers.recv != ABSENT)
    whole &= (layout.rank[transfers.send] == sender) & (layout.rank[transfers.recv] == receiver)
    send, recv, channel = (
        transfers.send[whole],
        transfers.recv[whole],
        (sender * layout.schedule.ranks + receiver)[whole],
    )
    sent, received = (np.argsort(channel * len(layout.index) + side, kind="stable") for side in (send, recv))
    for action, gets, wants in where(sent != received, recv[received], send[sent], send[received]):
        reason = f"gets the data of {layout.cite(gets, action)}, not of {layout.name(wants)}"
        yield layout.problem(action, "pairing", f"{reason}: sends and receives pair by their order")
