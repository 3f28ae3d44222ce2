"""Files as people save and type them, and files that hold no schedule."""

import pytest

from rankwatch_pipeline import BadInput, load
from rankwatch_pipeline.files import LARGEST, MOST_CELLS

CLEAN = "0F0,0F1,,0B0,0I1,0W1,0REDUCE_GRAD\n,1F0,(1F1;1B0)OVERLAP_F_B,1B1,1REDUCE_GRAD\n"
SPELLINGS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "csv.writer on Windows": CLEAN.replace("\n", "\r\r\n"),
    "no last newline": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", " ,\t").replace(";", " ; ").replace(")", " ) ").replace("0F1", "0 F 1"),
    "no-break spaces": CLEAN.replace(",", ",\u00a0"),
    "lower case": CLEAN.lower(),
    "trailing cells and rows": CLEAN.replace("\n", ",, ,\n") + ",,,,\n\n,,\n",
    "blank lines": "\n,,\n" + CLEAN.replace("\n", "\n \n"),
    "quoted": "".join(", ".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons and quotes": CLEAN.replace(",", ";").replace("(", '"(').replace("_F_B", '_F_B"'),
    "pasted with tabs": CLEAN.replace(",", "\t"),
    "leading zeros": CLEAN.replace("0F1", "00F01"),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "plan.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / "plan.csv")

    return read


@pytest.mark.parametrize("name", SPELLINGS)
def test_file_as_people_save_it_is_the_clean_one(read, name):
    assert read(SPELLINGS[name]).to_csv() == CLEAN


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("1F0 1F1", "holds several actions"),
        ("1F0;1F1", "holds several actions"),
        ("1F01B0", "holds several actions"),
        ("1F1 0", "is no action"),
        ("1F", "lacks its microbatch"),
        ("1UNSHARD0", "takes no microbatch"),
        ("F0", "is no action"),
        ("1X0", "is no action"),
        ("-1F0", "is no action"),
        ("1F0.0", "is no action"),
        ("1.00E+00", "is no action"),
        ("1F\u0663", "is no action"),
        ("Rank 1", "no headings"),
        ("1F" + "9" * 5000, "more than 9 digits"),
        ("(1F0;1B0)", "is no overlap"),
        ("(1F0)OVERLAP_F_B", "is no overlap"),
        ("(1F0;)OVERLAP_F_B", "is no overlap"),
        ("(1F0;1SEND_B0)OVERLAP_F_B", "is no overlap"),
        ("(" * 20_000 + "1F0;1B0" + ")OVERLAP_F_B" * 5000, "is no overlap"),
    ],
    ids=lambda value: value[:30],
)
def test_cell_that_is_no_action_is_named_by_row_and_column(read, cell, words):
    with pytest.raises(BadInput, match=f"plan.csv, row 3, column 2: .*{words}") as raised:
        read(f"0F0,0B0\n\n,{cell},1B0\n")
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no action"),
        (",,\n\n", "holds no action"),
        ("0F0,0B0\n,,\n1F0,1B0\n", "row 2, column 1: the row has only empty cells"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
        ("0F0,\0", "row 1"),
        ("x," * 100, "has more such cells"),
        ("0F0," + "1" * 200_000, "row 1: field larger"),
        ("," * (MOST_CELLS + 1), "has more than 8,000,000 cells"),
        ("0F0\n" * 20_000, "16,384 ranks"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_file_that_holds_no_schedule_says_why(read, content, words):
    with pytest.raises(BadInput, match=words):
        read(content)


def test_file_that_is_too_large_missing_or_a_folder_says_so(tmp_path):
    with open(tmp_path / "large.csv", "wb") as file:
        file.truncate(LARGEST + 1)
    for name, words in (("large.csv", "larger than 32 MB"), ("absent.csv", "No such file"), ("", "Is a directory")):
        with pytest.raises(BadInput, match=words):
            load(tmp_path / name)
