from pathlib import Path

import pytest

from dibs.client.readers.item_lists import read_lines, read_rows
from dibs.model.errors import InvalidError

SHEET = "sample,file\ncafé,a b.txt\nthé,c.txt\n"
SAVED_AS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


def saved(content):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "file"


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_list_reads_the_same_however_it_was_saved(how):
    assert read_lines(saved(SAVED_AS[how](SHEET))) == SHEET.splitlines()


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize("how", SAVED_AS)
def test_a_sheet_reads_the_same_however_it_was_saved(how, separator):
    rows = read_rows(saved(SAVED_AS[how](SHEET.replace(",", separator))))
    assert rows == [["sample", "file"], ["café", "a b.txt"], ["thé", "c.txt"]]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a,b\n"1,5","say ""hi""\nagain"\n', [["1,5", 'say "hi"\nagain']]),
        ("a;b\n1,5;2,5\n", [["1,5", "2,5"]]),
        ("sep=;\na;b\n1;2\n;\n", [["1", "2"]]),
        ("a,b,,\n1,,,\n", [["1", ""]]),
        (",a,b\n0,1,2\n", [["1", "2"]]),
        ('a\tb\n5" disk\tx,y\n', [['5" disk', "x,y"]]),
    ],
)
def test_what_spreadsheets_write(text, rows):
    assert read_rows(saved(text)) == [["a", "b"], *rows]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b;c\n1,2;3\n", "commas or by semicolons"),
        ("a,b\n1,2\n1,2,3\n", "line 3 has 3 cells"),
        ("a,b\n\n1\n", "line 3 has 1 cell"),
        ("My samples\na;b\n1;2\n", "no title above"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3 repeats"),
        ('a,b\n1,"2\n3,4\n', "line 2 cannot be read"),
        ("a,b\n", "at least one row"),
        (b"PK\x03\x04...", "save it as CSV"),
        ("a,b\né,1\n".encode() + b"\xe9,2\n", "line 3 is not valid utf-8"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, words):
    with pytest.raises(InvalidError, match=words):
        read_rows(saved(content))
