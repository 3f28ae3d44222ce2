"""Replacing a file, and reading the memory that cgroups leave."""

import pytest

from rankwatch.atomic import replace_file
from rankwatch.cgroup import available_memory


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def parts():
        yield b"half"
        raise OSError("no space")

    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="no space"):
        replace_file(path, parts())
    assert [(one.name, one.read_text()) for one in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.parametrize(("keep_mode", "mode"), [(False, 0o600), (True, 0o640)])
def test_replaced_file_gets_the_given_mode_or_keeps_its_own(tmp_path, keep_mode, mode):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o640)
    replace_file(path, [b"n", b"ew"], mode=0o600, keep_mode=keep_mode)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000", "memory.current": "3000", "memory.stat": "file 2000\nanon 1000"},
        {
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.usage_in_bytes": "3000",
            "memory/memory.stat": "total_cache 2000\ntotal_rss 1000",
        },
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_cgroup_limits_the_memory_with_or_without_its_cache(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert available_memory(root=tmp_path) == 2000
    assert available_memory(root=tmp_path, cache_is_free=True) == 4000


def test_cgroup_without_a_limit_leaves_the_hosts_memory(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.current").write_text("3000\n")
    assert available_memory(root=tmp_path) > 1 << 20
