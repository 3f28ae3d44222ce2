"""The kinds of action, as torch spells them. Their numbers are stored in journals, so new ones go at the end."""

from __future__ import annotations

import re

NAMES = ("F", "B", "I", "W", "SEND_F", "RECV_F", "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD")
FORWARD, BACKWARD, INPUT, WEIGHT, SEND_F, RECV_F, SEND_B, RECV_B, UNSHARD, RESHARD, REDUCE_GRAD = range(len(NAMES))
NUMBERS = {name: kind for kind, name in enumerate(NAMES)}

COMPUTING = SEND_F
"""The kinds below this one compute."""
PER_MICROBATCH = UNSHARD
"""The kinds below this one take a microbatch."""
OVERLAP = "OVERLAP_F_B"
NONE = -1
"""In place of a kind, a stage, a microbatch or a step."""

MEANINGS = (
    "forward",
    "backward",
    "input backward",
    "weight backward",
    "send of activations",
    "receive of activations",
    "send of gradients",
    "receive of gradients",
    "unsharding",
    "resharding",
    "reduction of gradients",
)


def spell(stage: int, kind: int, microbatch: int) -> str:
    """An action as torch writes it: `1F0`, `1UNSHARD`."""
    return f"{stage}{NAMES[kind]}{'' if microbatch == NONE else microbatch}"


def parse(action: str) -> tuple[int, int, int] | None:
    """The stage, kind and microbatch of an action that `spell` wrote, or None."""
    match = re.fullmatch("([0-9]{1,9})([A-Z_]+)([0-9]{0,9})", action)
    return (int(match[1]), NUMBERS[match[2]], int(match[3] or NONE)) if match and match[2] in NUMBERS else None
