import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Has pip install one of the examples into a folder of its own, for PYTHONPATH."""
    folders = {}

    def install(name):
        if name not in folders:
            folder, source = tmp_path_factory.mktemp(name), Path(__file__).parents[2] / "examples" / name
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, source]
            subprocess.run(command, check=True, timeout=300)
            folders[name] = folder
        return folders[name]

    return install
