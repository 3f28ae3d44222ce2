"""Loading untrusted files.

A pickle that can name no class or function runs no code, but a few bytes of it can still ask for all memory, hash for
years or overflow the C stack. So files are loaded in child processes, under limits.
"""

from __future__ import annotations

import faulthandler
import gc
import io
import json
import multiprocessing
import os
import pickle
import resource
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from rankwatch.flight_recorder.trace import Trace, parse
from rankwatch.text import shorten

LARGEST = 128 * 2**20
PICKLE = pickle.PROTO

_MOST_WORKERS = 8
_BUFFER = 2**16
_SECONDS, _SECONDS_PER_BYTE = 2.0, 0.5 / 2**20
_MEMORY, _MEMORY_PER_BYTE = 256 * 2**20, 24
_EXCESSIVE = "it is nested too deeply, or takes more time or memory than a dump of its size"


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it asks to run {module}.{name}")


def load_all(files: Sequence[Path]) -> dict[Path, Trace | str]:
    """Each file's trace, or why it has none."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    found: dict[Path, Trace | str] = {}
    while waiting := [file for file in files if file not in found]:
        found |= _in_children(waiting, workers)
        # A child that dies takes its pool along. The file that killed it is among the first that are left.
        for file in [file for file in waiting if file not in found][:workers]:
            found[file] = _in_children([file], 1).get(file, _EXCESSIVE)
    return found


def _in_children(files: Sequence[Path], workers: int) -> dict[Path, Trace | str]:
    pool = ProcessPoolExecutor(min(workers, len(files)), multiprocessing.get_context("fork"), _prepare)
    found, shared = {}, dict[tuple[int, ...], tuple[int, ...]]()
    try:
        with suppress(BrokenProcessPool):
            for file, result in zip(files, pool.map(_load, files), strict=True):
                if isinstance(result, Trace):  # or memory would grow with the square of the ranks
                    result.members = {name: shared.setdefault(ranks, ranks) for name, ranks in result.members.items()}
                found[file] = result
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def _prepare() -> None:
    gc.disable()  # it would walk each dump again and again as it grows
    gc.freeze()
    faulthandler.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _load(file: Path) -> Trace | str:
    limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        status = file.stat()
        room = psutil.Process().memory_info().vms + _MEMORY + _MEMORY_PER_BYTE * status.st_size
        resource.setrlimit(resource.RLIMIT_AS, (room if limits[0] < 0 else min(room, limits[0]), limits[1]))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_BYTE * status.st_size)
        with io.BufferedReader(io.FileIO(file), _BUFFER) as stream:
            trace = parse(_DataOnly(stream).load() if stream.peek(1).startswith(PICKLE) else json.load(stream))
        trace.written_at = status.st_mtime
        return trace
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    except (MemoryError, RecursionError):
        return _EXCESSIVE
    except (EOFError, pickle.UnpicklingError, json.JSONDecodeError) as error:
        return f"it is half-written or damaged ({shorten(str(error), 100)})"
    except KeyError as error:
        return f"its entries have no {error}"
    except Exception as error:  # a damaged pickle can raise nearly anything
        return f"it is not a Flight Recorder dump ({shorten(str(error), 100)})"
    finally:
        gc.collect()
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
