import functools

import pytest
from commands import in_process
from toys import install_plugin


@pytest.fixture
def dry_run(tmp_path, capfd):
    return functools.partial(in_process, tmp_path, capfd, "replay", "--dry-run", "--trace-path")


@pytest.fixture
def odd_backends(tmp_path):
    """The variables with which a command finds the backends of odd_backends.py."""
    for name in ("wrong", "slowgpu"):
        source = f"import odd_backends\n@hookimpl\ndef rankwatch_backend():\n    return odd_backends.offer({name!r})"
        install_plugin(tmp_path / "plugins", "rankwatch", source, name)
    return {"PYTHONPATH": str(tmp_path / "plugins")}
