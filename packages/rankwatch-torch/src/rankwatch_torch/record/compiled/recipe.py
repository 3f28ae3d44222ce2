"""How to build kernels.cpp against the installed torch. Only the trial imports torch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import mmap
import re
from pathlib import Path
from types import ModuleType

from rankwatch.record import Recipe, with_task_writer
from rankwatch_torch import VERSIONS

_SOURCES = ("kernels.cpp", "python.h", "arguments.h", "plans.h", "works.h", "ddp.h", "calls.h")


@functools.cache
def recipe() -> Recipe | None:
    """The recipe, or None where torch is missing or too old."""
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
    release = VERSIONS.parse(version[1]) if version else VERSIONS.newest
    if release < VERSIONS.oldest:
        return None
    abi = _pybind_abi(home / "lib" / "libtorch_python.so") if release < (2, 9) else ()
    own = Recipe(
        "rankwatch_kernels",
        tuple(map(Path(__file__).with_name, _SOURCES)),
        ("-std=c++20", *abi, "-lc10", "-ltorch_cpu", "-ltorch_python"),
        against=f"torch {version[1] if version else ''}",
        build_id=f"{about}{sizes}",
        paths=(f"-I{home}/include", f"-I{home}/include/torch/csrc/api/include", f"-L{home}/lib"),
        prepare=functools.partial(importlib.import_module, "torch.distributed"),
        check=_check,
    )
    return with_task_writer(own)


def _pybind_abi(library: Path) -> tuple[str, ...]:
    """Before pybind11 3, two modules share their types only if they name the same release of the compiler."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = re.search(rb"__pybind11_internals_v\d+_gcc_libstdcpp(_cxxabi\d+)", content)
        return (f'-DPYBIND11_BUILD_ABI="{found[1].decode()}"',) if found else ()


def _check(module: ModuleType) -> None:
    from rankwatch_torch.record.compiled import trial

    trial.run(module)
