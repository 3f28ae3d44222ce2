"""What watchers tell each other. A node's times are on its own clock, and the board's on the run's."""

from __future__ import annotations

import errno
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from rankwatch.exchange import Exchange
from rankwatch.verdict import Verdict

T = TypeVar("T")

FORMAT = 1
LARGEST = 16 * 1024 * 1024
"""Of one message, packed or not."""
_MAGIC = b"RWX"


class Brief(Struct, frozen=True, array_like=True):
    """One rank, in a line."""

    rank: int
    status: str
    call: str
    where: str
    waits_since: float | None
    steady_for: float
    polled_at: float
    free_threads: int | None


class Part(Struct, frozen=True, omit_defaults=True):
    """One watcher's ranks of one world."""

    number: int
    rendezvous: str
    """Empty for processes that their launcher calls ranks, and that have joined nothing yet."""
    size: int
    program: str
    began_at: float
    now: float
    ranks: tuple[Brief, ...]
    state: int = 0
    """It grows whenever a parcel would differ."""
    parcel: int = 0
    """The serial number of the latest parcel."""
    marks: dict[bytes, tuple[int, ...]] = {}
    """For each channel that reaches other nodes: a rank, and then pairs of a sequence number and its digest."""
    left_at: float | None = None
    """When the last of its ranks left the world."""
    gone_at: float | None = None
    """When the last of its processes ended."""
    awake_since: float = 0.0
    has_communicated: bool = False
    is_troubled: bool = False
    is_falling: bool = False
    restarts_left: bool = False
    joined_at: float = 0.0
    ordinal: int = 0
    """How many worlds of this rendezvous and size its processes were in before."""

    @property
    def is_whole(self) -> bool:
        """Then its own watcher judges it."""
        return len(self.ranks) >= self.size


class Summary(Struct, frozen=True, omit_defaults=True):
    """What each watcher publishes all the time."""

    host: str
    clock: str = ""
    """Equal where two watchers' monotonic clocks are one."""
    offset: float = 0.0
    """From its clock to the run's."""
    sent_at: float = 0.0
    parts: tuple[Part, ...] = ()
    notes: tuple[str, ...] = ()
    kill_after: float | None = None
    interrupted_at: float | None = None
    has_ended: bool = False


class Parcel(Struct, frozen=True, omit_defaults=True):
    """A part in detail, sent on suspicion."""

    serial: int
    state: int
    now: float
    body: bytes
    inquiry: float = 0.0
    """The one that it answers."""
    is_cut: bool = False
    """The journals hold more."""
    has_details: bool = False
    """It may hold source code, and the messages of exceptions that were caught."""


class Inquiry(Struct, frozen=True):
    """The judge wants these ranks' whole journals and their source files."""

    at: float
    ranks: tuple[int, ...]
    wants_stacks: bool = False
    may_signal: bool = False


class Ruling(Struct, frozen=True, omit_defaults=True):
    """The judge's word on the latest attempt."""

    attempt: tuple[str, int] = ("", 0)
    """The watcher and the number of its first part."""
    verdict: Verdict | None = None
    suspicion: Verdict | None = None
    live_at: float = 0.0
    """When the attempt was last under way. It is no concern of a watcher that started later."""
    is_hung: bool = False
    """Ranks wait because of the verdict, proven or not."""
    should_end: bool = False
    wants_parcels: bool = False
    round: float = 0.0
    """When it changes, each watcher sends one parcel."""
    inquiry: Inquiry | None = None
    names: tuple[tuple[str, int, str], ...] = ()
    """For the next judge: the attempts' folders, after their first parts."""
    is_superseded: bool = False
    """By a world that one watcher sees whole, and judges."""
    rendezvous: str = ""
    """The attempt's. Another job may use the same folder."""
    is_unspoken: bool = False
    """The judge is another job's watcher, and has printed nothing."""


class Board(Struct, frozen=True, omit_defaults=True):
    """What the judge publishes all the time."""

    term: int
    now: float
    clock: str
    offset: float
    process: tuple[str, int, int]
    """The judge's pid namespace, pid and start."""
    watchers: int
    patience: float
    """How long a watcher may be quiet before it counts as silent."""
    ruling: Ruling = Ruling()
    is_vacant: bool = False
    is_closed: bool = False
    """Every watcher has ended or is silent."""


class Damaged(ValueError):
    """Its text follows the name of the file."""


def encode(message: object) -> bytes:
    return _MAGIC + bytes([FORMAT]) + zlib.compress(_pack(message), 1)


def _pack(message: object) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except UnicodeEncodeError:  # a file name or an exception's text that was no UTF-8
        return msgspec.msgpack.encode(_escaped(msgspec.to_builtins(message, builtin_types=(bytes,))))


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def decode(data: bytes, kind: type[T], largest: int = LARGEST) -> T:
    if len(data) > largest:
        raise Damaged(f"is larger than {largest >> 20} MB")
    if len(data) < 4 or not data.startswith(_MAGIC):
        raise Damaged("is not a watcher's" if data else "is empty")
    if data[3] != FORMAT:
        raise Damaged(f"has format {data[3]}, and this rankwatch reads {FORMAT}")
    try:
        inflater = zlib.decompressobj()
        plain = inflater.decompress(data[4:], largest)
        if not inflater.eof:
            raise Damaged(f"is larger than {largest >> 20} MB" if len(plain) >= largest else "is cut short")
        return msgspec.msgpack.decode(plain, type=kind)
    except (zlib.error, msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise Damaged("is damaged") from error


def read(exchange: Exchange, name: str, kind: type[T]) -> T | None:
    data = exchange.get(name, LARGEST + 1)
    return None if data is None else decode(data, kind)


def board(exchange: Exchange, run: int) -> Board | None:
    """The judge writes it anew all the time. NFS fails a reader whose file is replaced."""
    try:
        return read(exchange, f"{run}/board", Board)
    except (Damaged, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ESTALE:
            raise
        return None


def latest_run(exchange: Exchange) -> int:
    """Watchers that use the folder at the same time make one run. They are numbered from 1."""
    return max((int(name) for name in exchange.names("") if name.isascii() and name.isdecimal()), default=0)


def period(watchers: int) -> float:
    """Between a watcher's summaries. The judge reads at most a thousand a second."""
    return max(0.5, watchers / 1000)
