"""Jobs get the recorder that RANKWATCH_RECORDER names, or else the compiled one, and never the user's own cache."""

import os
import shutil
import subprocess
import sys

import pytest

HAS_COMPILER = shutil.which("c++") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("sampled") and item.callspec.indices["scenario"] % 3:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def built():
    if not HAS_COMPILER:
        pytest.skip("needs a C++ compiler")
    subprocess.run([sys.executable, "-m", "rankwatch", "build"], check=True, timeout=900)


@pytest.fixture(scope="session", autouse=True)
def chosen_recorder(request):
    os.environ.setdefault("RANKWATCH_CACHE", str(request.config.rootpath / ".pytest_cache" / "compiled"))
    if os.environ.setdefault("RANKWATCH_RECORDER", "compiled" if HAS_COMPILER else "python") == "compiled":
        request.getfixturevalue("built")


@pytest.fixture(params=["python", "compiled"])
def each_recorder(request, monkeypatch):
    if request.param == "compiled":
        request.getfixturevalue("built")
    monkeypatch.setenv("RANKWATCH_RECORDER", request.param)
    return request.param
