"""Reading the job's source, as people save it."""

import time

import pytest

from rankwatch import Frame
from rankwatch.diagnose import source
from rankwatch.watch.storage.source_files import LARGEST, Sources

CODE = """\
# A loop
for batch in batches:  # é
    if not batch:
        continue
    try:
        reduce(batch)
    except MemoryError:
        report()
"""


def test_guards_run_from_the_loop_inwards():
    guards = source.guards({"a.py": CODE}, Frame("a.py", 8))
    assert [(guard.kind, guard.frame.line) for guard in guards] == [("loop", 2), ("handler", 7)]


def test_way_past_a_call_is_the_jump_and_its_condition():
    assert [frame.line for frame in source.escapes({"a.py": CODE}, Frame("a.py", 6))] == [4, 3]


def test_file_that_does_not_parse_still_shows_its_line():
    assert source.excerpt({"a.py": "if x:\n  call(\n"}, "At", Frame("a.py", 2)).lines == ("> 2 | call(",)


@pytest.mark.parametrize(
    "data",
    [
        CODE.encode(),
        CODE.encode("utf-8-sig"),
        CODE.replace("\n", "\r\n").encode(),
        CODE.replace("    ", "\t").encode(),
        CODE.replace("A loop", "coding: latin-1").encode("latin-1"),
        CODE.replace("# é", "# \f\u2028").encode(),
    ],
    ids=["plain", "bom", "crlf", "tabs", "latin-1", "other line breaks"],
)
def test_any_spelling_of_a_file_gives_the_same_excerpt(tmp_path, data):
    (tmp_path / "a.py").write_bytes(data)
    excerpt = source.excerpt(Sources(time.time() + 1), "At", Frame(str(tmp_path / "a.py"), 4))
    assert excerpt.lines == ("  3 | if not batch:", "> 4 |     continue")


@pytest.mark.parametrize(("text", "started"), [(CODE, -60), (CODE + "#" * LARGEST, 1)], ids=["edited since", "huge"])
def test_file_that_cannot_be_trusted_or_kept_is_named_and_not_shown(tmp_path, text, started):
    (tmp_path / "a.py").write_text(text)
    excerpt = source.excerpt(Sources(time.time() + started), "At", Frame(str(tmp_path / "a.py"), 4))
    assert (excerpt.title, excerpt.lines) == ("At a.py:4", ())
