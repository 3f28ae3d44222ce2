"""How to build kernels.cpp against the installed torch. Only the trial imports torch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType

from rankwatch.record import Recipe


@functools.cache
def recipe() -> Recipe | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    home = Path(spec.origin).parent
    try:
        about = (home / "version.py").read_text()
        sizes = [(home / "lib" / f"lib{name}.so").stat().st_size for name in ("torch_cpu", "torch_python")]
    except OSError:
        return None
    version = re.search(r"__version__ = ['\"](.*?)['\"]", about)
    return Recipe(
        "rankwatch_kernels",
        (Path(__file__).with_name("kernels.cpp"),),
        ("-std=c++20", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        against=f"torch {version[1] if version else ''}",
        build_id=f"{about}{sizes}",
        paths=(f"-I{home}/include", f"-I{home}/include/torch/csrc/api/include", f"-L{home}/lib"),
        prepare=functools.partial(importlib.import_module, "torch.distributed"),
        check=_check,
    )


def _check(module: ModuleType) -> None:
    from rankwatch_torch import trial

    trial.run(module)
