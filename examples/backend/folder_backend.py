"""A backend whose ranks pass numpy arrays through files in a shared folder. It never deletes one."""

import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy

from rankwatch import CommAborted, InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import Backend, Connection, Declaration, Place, Request, Work
from rankwatch.launch import launched_as


def publish(path: Path, data: bytes) -> None:
    draft = path.with_name(f"draft-{path.name}")
    draft.write_bytes(data)
    draft.replace(path)


class FolderWork(Work):
    def __init__(self, connection: "FolderConnection", files: list[Path], request: Request) -> None:
        self.connection, self.files = connection, files
        self.op, self.reduce_op, self.root, self.output = request.op, request.reduce_op, request.root, request.output

    def poll(self) -> bool:
        if self.connection.aborted:
            raise CommAborted("the group was aborted")
        if not all(file.exists() for file in self.files):
            return False
        if self.op != "barrier":
            parts = [numpy.fromfile(file, self.output.dtype).reshape(self.output.shape) for file in self.files]
            self.output[...] = parts[self.root] if self.op == "broadcast" else getattr(numpy, self.reduce_op)(parts, 0)
        return True


class FolderConnection(Connection):
    def __init__(self, folder: Path, group: Declaration) -> None:
        self.native, self.group, self.calls, self.aborted = folder, group, itertools.count(), False
        folder.mkdir(exist_ok=True)

    def run(self, request: Request) -> Work:
        call = next(self.calls)
        files = [self.native / f"{call}-{request.op}-{request.count}-{rank}" for rank in self.group.members]
        publish(files[self.group.rank], b"" if request.input is None else request.input.tobytes())
        return FolderWork(self, files, request)

    def abort(self) -> None:
        self.aborted = True

    def close(self) -> None:
        pass  # it holds no thread and no descriptor


class FolderBackend(Backend):
    def place(self) -> Place:
        place, port = launched_as(), os.environ.get("MASTER_PORT")
        if place is None or port is None:
            raise LaunchError("the folder backend needs RANK, WORLD_SIZE and MASTER_PORT")
        self.rank, self.folder = place[0], Path(tempfile.gettempdir(), f"folder-backend-{port}")
        self.folder.mkdir(exist_ok=True)
        return Place(*place, rendezvous=port)

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        publish(self.folder / f"{quote(key, safe='')}-{self.rank}", notice)

    def notices(self, key: str, authors: Sequence[int]) -> dict[int, bytes]:
        files = {author: self.folder / f"{quote(key, safe='')}-{author}" for author in authors}
        return {author: file.read_bytes() for author, file in files.items() if file.exists()}

    def connect(self, group: Declaration) -> Connection:
        return FolderConnection(self.folder / group.key, group)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if not isinstance(tensor, numpy.ndarray):
            raise InvalidArgument(f"the folder backend takes a numpy.ndarray, not {type(tensor).__name__}")
        return "cpu", tensor.dtype.name, tensor.shape

    def allocate(self, count: int, dtype: str, device: str) -> Any:
        return self.from_numpy(numpy.zeros(count), dtype, device)

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        if dtype == "bfloat16":
            raise Unsupported("numpy has no bfloat16")
        return numpy.array(values, dtype)

    def to_numpy(self, tensor: Any) -> Any:
        return tensor
