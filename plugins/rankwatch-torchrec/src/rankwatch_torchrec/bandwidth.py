"""From a model's times to the bandwidths that TorchRec divides by."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping

from rankwatch_bench import collectives, units
from rankwatch_bench import model as models
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import Fitted, Model, NotMeasured

try:
    from torchrec.distributed.planner.types import BasicCommsBandwidths, CollectiveType, GeneralizedCommsBandwidth
except ImportError as error:
    raise ImportError(
        f"rankwatch_torchrec needs a TorchRec that has GeneralizedCommsBandwidth ({error}). "
        "Install the torchrec and fbgemm that match your torch"
    ) from error

_MESSAGE_SIZE = 64 * 2**20
_USUAL_HOST = 8
_LEAST_SECONDS = 1e-12
# TorchRec's own two figures stand for these three, and never for all_reduce.
_EMBEDDING_TRAFFIC = ("all_to_all", "reduce_scatter", "all_gather")

_log = logging.getLogger("rankwatch_torchrec")


def load(
    path: str | os.PathLike[str] | Model,
    message_size: int | str | Mapping[str | CollectiveType, int | str] = _MESSAGE_SIZE,
    *,
    default: GeneralizedCommsBandwidth | None = None,
) -> MeasuredBandwidth:
    """Bandwidths from a model file, a `"module:name"` or a model object.

        Topology(world_size=16, local_world_size=8, compute_device="cuda",
                 generalized_comms_bandwidths=load("model.json", message_size="16M"))

    TorchRec asks for no size, so the model is read at `message_size`: one for all, or one for each collective.
    `default` answers for what was not measured, in place of TorchRec's constants.
    """
    sizes = {kind.value: _MESSAGE_SIZE for kind in CollectiveType}
    given = message_size.items() if isinstance(message_size, Mapping) else [(name, message_size) for name in sizes]
    for kind, size in given:
        name = kind.value if isinstance(kind, CollectiveType) else collectives.named(kind)
        if name not in sizes:
            raise BadInput(f"message_size names {name}, but TorchRec asks only about {', '.join(sizes)}")
        try:
            sizes[name] = units.parse_size(str(size))
        except BadInput as error:
            raise BadInput(f"message_size: {error}") from error
        if not sizes[name]:
            raise BadInput("message_size must be at least 1 byte")
    return MeasuredBandwidth(models.load(path), sizes, default or BasicCommsBandwidths())


class MeasuredBandwidth(GeneralizedCommsBandwidth):  # type: ignore[misc, unused-ignore]
    """A model's bandwidths, in bytes per millisecond. It logs once whenever it extrapolates or gives the default."""

    def __init__(self, model: Model, sizes: Mapping[str, int], default: GeneralizedCommsBandwidth) -> None:
        self._model, self._sizes, self._default = model, dict(sizes), default
        # The planner asks the same few questions again for every shard of every option.
        self._answers: dict[tuple[int, int, CollectiveType], float] = {}

    def get_bw(self, local_world_size: int, world_size: int, collective_type: CollectiveType) -> float:
        """A collective's algorithm bandwidth on so many ranks."""
        question = local_world_size, world_size, collective_type
        if question not in self._answers:
            self._answers[question] = self._answer(*question)
        return self._answers[question]

    @property
    def intra_host_bw(self) -> float:
        """A typical bandwidth within one host."""
        return self._typical(across_hosts=False) or float(self._default.intra_host_bw)

    @property
    def inter_host_bw(self) -> float:
        """A typical bandwidth between hosts."""
        return self._typical(across_hosts=True) or float(self._default.inter_host_bw)

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {units.size(size)}" for name, size in self._sizes.items())
        return f"MeasuredBandwidth: inter_host_bw={self.inter_host_bw}, intra_host_bw={self.intra_host_bw}, at {sizes}"

    def _answer(self, per_host: int, ranks: int, kind: CollectiveType) -> float:
        bandwidth, doubts = self._measured(kind.value, ranks, per_host) if ranks > 1 else (None, ())
        if doubts:
            outcome = "keeps the default bandwidth" if bandwidth is None else "is extrapolated"
            _log.warning("%s on %d ranks, %d per host, %s: %s", kind.value, ranks, per_host, outcome, "; ".join(doubts))
        if bandwidth is None:
            return float(self._default.get_bw(local_world_size=per_host, world_size=ranks, collective_type=kind))
        return bandwidth * (_all_reduce_factor(ranks / per_host) if kind is CollectiveType.ALL_REDUCE else 1)

    def _measured(self, collective: str, ranks: int, per_host: int) -> tuple[float | None, tuple[str, ...]]:
        size = self._sizes[collective]
        try:
            answer = self._model.predict(collective, ranks, size, min(per_host, ranks))
        except NotMeasured as error:
            return None, (str(error),)
        if answer.guessed:
            return None, ("the model only has a guess", *answer.extrapolated)
        return size / max(answer.seconds, _LEAST_SECONDS) / 1000, answer.extrapolated

    def _typical(self, *, across_hosts: bool) -> float | None:
        """On the most ranks that were measured within one host, or across several."""
        for collective in _EMBEDDING_TRAFFIC:
            layouts = [(_USUAL_HOST, _USUAL_HOST), (2 * _USUAL_HOST, _USUAL_HOST)]
            if isinstance(self._model, Fitted):
                curves = [curve for curve in self._model.curves if curve.collective == collective and curve.ranks > 1]
                layouts = [(curve.ranks, curve.ranks_per_host) for curve in curves if curve.ranks_per_host]
            for ranks, per_host in sorted(layouts, reverse=True):
                if (ranks > per_host) == across_hosts and (bandwidth := self._measured(collective, ranks, per_host)[0]):
                    return bandwidth
        return None


def _all_reduce_factor(hosts: float) -> float:
    """What TorchRec multiplies an all-reduce's time by: 1, 1.5 or 3. A measured time includes that already."""
    return (2 - 1 / max(hosts, 1)) if hosts <= 2 else 3
