"""From what a user names to a model."""

from __future__ import annotations

import importlib
import math
import os
import re
import sys
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from pathlib import Path

from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import stored
from rankwatch_bench.model.fitted import Fitted
from rankwatch_bench.model.protocol import Model, Prediction

_IN_PYTHON = re.compile(r"(?!\d)\w[\w.]*:(?!\d)\w[\w.]*(?<!\.json)")


def load(source: str | os.PathLike[str] | Model) -> Model:
    """A model file, a user's `"module:name"`, or a user's object.

        load("model.json").predict("all_reduce", ranks=16, size=2**20).seconds

    `name` is a model, or a class or function that gives one. A file of the same name wins, and runs no code.
    """
    if isinstance(source, str) and _IN_PYTHON.fullmatch(source) and not os.path.lexists(source):
        return _checked(source, _imported(source))
    if isinstance(source, str | os.PathLike):
        return stored.read(Path(source))
    return _checked(type(source).__name__, source)


def _imported(source: str) -> object:
    module, _, name = source.partition(":")
    # An installed command does not look in the working folder, as `python -m` would.
    sys.path.append(folder := os.getcwd())
    try:
        found: object = reduce(getattr, name.split("."), importlib.import_module(module))
        return found() if callable(found) and (isinstance(found, type) or not isinstance(found, Model)) else found
    except Exception as error:
        raise BadInput(f"the model {source} cannot be loaded: {type(error).__name__}: {error}") from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]


def _checked(name: str, model: object) -> Model:
    if not isinstance(model, Model):
        raise BadInput(f"{name} is no model: it has no method predict(collective, ranks, size, ranks_per_host)")
    return model if isinstance(model, Fitted | _UsersModel) else _UsersModel(name, model)


@dataclass(frozen=True)
class _UsersModel:
    """Names the model in its own mistakes, which would otherwise show up far from it, in a planner or a plot."""

    name: str
    model: Model

    def predict(self, collective: str, ranks: int, size: int, ranks_per_host: int | None = None) -> Prediction:
        call = f"{collective} of {size} bytes on {ranks} ranks"
        try:
            answer = self.model.predict(collective, ranks, size, ranks_per_host)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"the model {self.name} failed on {call}: {type(error).__name__}: {error}") from error
        if not (isinstance(answer, Prediction) and _is_time(answer.seconds)):
            raise BadInput(
                f"the model {self.name} gave {answer!r} for {call}. It must give a Prediction of 0 s or more"
            )
        reasons: object = answer.extrapolated
        in_words = (reasons,) if isinstance(reasons, str) else tuple(map(str, answer.extrapolated or ()))
        return Prediction(float(answer.seconds), in_words, bool(answer.guessed))


def _is_time(seconds: object) -> bool:
    return isinstance(seconds, Real) and 0 <= float(seconds) < math.inf
