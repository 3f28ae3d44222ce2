"""Formatting tables."""

from rankwatch.text import align_columns, grid


def test_columns_line_up_on_either_side_and_a_short_row_ends_early():
    rows = [("op", "calls", "note"), ("barrier", "12", ""), ("send",)]
    assert align_columns(rows, right={1}) == ["op       calls  note", "barrier     12", "send"]


def test_marks_do_not_shift_a_grids_columns():
    rows = [("rank 0", "F0", "B0"), ("rank 1", "F10", "B0")]
    assert grid(rows, marked=[(0, 1)], blamed=[(1, 2)]) == ["rank 0 > F0    B0", "rank 1   F10 ! B0"]
