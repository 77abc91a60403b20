import os
from pathlib import Path

import pytest

from dibs.client.readers.item_lists import read_lines
from dibs.model.errors import InvalidError
from dibs.system.sheets import read_rows

pytestmark = pytest.mark.filterwarnings("ignore::UnicodeWarning")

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


def saved(content, name="file"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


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
        ('a\tb\n"Big" data\t5\n', [['"Big" data', "5"]]),
        ('"a"\t"b"\n"first"\t"A"\t5\n', [["A", "5"]]),
        ('"a" "b"\n"1" "A B" 5\n', [["A B", "5"]]),
        ("# made by x, on monday, at 9\n\n#,\n## v2\na,b\n#1,2\n", [["#1", "2"]]),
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
        ("# note\na,b\n1\n", "line 3 has 1 cell"),
        ("a,b\n1,2,5\n2,3,5\n", "line 2 has 3 cells"),
        ('a\tb\n"x"\t"Big" data\n', "line 2 cannot be read"),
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


@pytest.mark.parametrize(
    ("text", "used", "rows"),
    [
        ("tags\na;b\nc;d\n", ["tags"], [["tags"], ["a;b"], ["c;d"]]),
        ('dose\n1,5\n"2,5"\n', ["dose"], [["dose"], ["1,5"], ["2,5"]]),
        ("##v4\n#chrom\tat\n1\t2\n", [], [["#chrom", "at"], ["1", "2"]]),
        ("#a,b\n1,2,\n", [], [["#a", "b"], ["1", "2"]]),
        ("# made by\n# the sequencer\ntags\na\n", ["tags"], [["tags"], ["a"]]),
        ("#tags\na;b\nc;d\n", ["#tags"], [["#tags"], ["a;b"], ["c;d"]]),
        ("#hex\n#fff\nred\n", [], [["#hex"], ["#fff"], ["red"]]),
        ("gro\u0308sse,n\no\u0308,5\n", ["gr\xf6sse"], [["gr\xf6sse", "n"], ["o\u0308", "5"]]),
        ("gr\xf6sse\n5\n", ["gro\u0308sse"], [["gro\u0308sse"], ["5"]]),
    ],
)
def test_the_line_that_names_the_columns_is_found(text, used, rows):
    assert read_rows(saved(text), used=used) == rows


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# x,y\n1,2\n3,4\n", "'# x' names a column, and is no comment"),
        ("Report\ntags\na\n", "'tags' is read as a row"),
        ("tags,n\na,2\nTotal,2\n", "'Total', is a task like the others"),
        ("tags,mass,time\n,[kg],s\na,1.5,3\nb,2e3,4\n", "looks like units, but is a task"),
    ],
)
def test_a_line_that_may_be_no_part_of_the_table_is_kept_with_a_note(text, words):
    with pytest.warns(UserWarning, match=words):
        assert read_rows(saved(text), used=["tags"]) == [line.split(",") for line in text.splitlines()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["a,NA,", "a,all,3", "a,1,2"])
def test_a_first_row_with_a_number_or_with_gaps_is_not_taken_for_units(first):
    assert len(read_rows(saved(f"name,x,y\n{first}\nb,1,2\n"))) == 3


def test_row_numbers_without_quotes_are_left_out_with_a_note():
    with pytest.warns(UserWarning, match="a row number from R"):
        assert read_rows(saved("a\tb\n1\tA\t5\n2\tB\t6\n")) == [["a", "b"], ["A", "5"], ["B", "6"]]


def test_names_from_print0_are_taken_as_they_are():
    assert read_lines(saved(b"./a b \0two\nlines\0caf\xe9\0")) == ["./a b ", "two\nlines", "caf\0e9"]
    assert read_lines(saved("ab\n".encode("utf-16-le"))) == ["ab"]
    with pytest.raises(InvalidError, match="names of one letter from find -print0, or one line of UTF-16"):
        read_lines(saved(b"a\0b\0"))
    assert (read_lines("file", "bytes"), read_lines("file", "utf-16-le")) == (["a", "b"], ["ab"])


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.tsv", "sheet.txt"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_an_extension_counts_only_if_its_separator_fits_the_rows(name, separator):
    text = f"a{separator}b\n1{separator}2\n3{separator}4{separator}\n"
    assert read_rows(saved(text, name)) == [["a", "b"], ["1", "2"], ["3", "4"]]


@pytest.mark.parametrize(
    ("name", "text", "separator", "rows"),
    [
        ("s.csv", "tags\na;b\nc;d;e\n", None, [["tags"], ["a;b"], ["c;d;e"]]),
        ("s.csv", "tags\na;b\nc;d\n", ",", [["tags"], ["a;b"], ["c;d"]]),
        ("s.txt", "dose\n1,5\t\n", None, [["dose"], ["1,5"]]),
        ("s.tsv", "tags\na,b\nc,d\n", None, [["tags"], ["a,b"], ["c,d"]]),
        ("s.csv", "a;b, mg\n1;2,5\n", ";", [["a", "b, mg"], ["1", "2,5"]]),
        ("s.csv", "sep=,\na\tb\n1\t2\n", "tab", [["a", "b"], ["1", "2"]]),
        ("s.txt", "a  b\n1  2\n", " ", [["a", "b"], ["1", "2"]]),
    ],
)
def test_a_separator_that_is_given_settles_any_doubt(name, text, separator, rows):
    assert read_rows(saved(text, name), separator=separator) == rows


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--each-row", "file", "--separator", ";;"], "--separator ';;' cannot separate cells"),
        (["--each-row", "file", "--encoding", "rot13"], "--encoding 'rot13' is not a text encoding"),
        (["--each-line", "file", "--separator", ";"], "--separator needs a sheet"),
        (["--encoding", "cp1251"], "--encoding needs a file"),
    ],
)
def test_a_wrong_or_useless_separator_or_encoding_is_refused(shared, flags, words):
    saved(SHEET)
    assert words in shared.dibs("submit", *flags, "--", "true", status=2).stderr


def test_the_command_names_an_encoding_that_it_detected_and_takes_another(shared):
    command = ("--dry-run", "--each-line", saved("да\n".encode("cp1251")), "--", "echo", "{}")
    guessed = shared.dibs("submit", *command)
    assert guessed.stderr.startswith("note: file is not UTF-8, and was read as Windows-1252; if that is")
    told = shared.dibs("submit", "--encoding", "cp1251", *command)
    assert (guessed.stdout, told.stdout, told.stderr) == ("echo 'äà'\n", "echo 'да'\n", "")


def test_the_names_of_files_reach_the_job_as_the_bytes_that_they_are(shared):
    names = [b"caf\xe9", "thé".encode(), b"\x81"]
    for number, name in enumerate(names):
        Path(os.fsdecode(name)).write_text(f"{number}\n")
    done = shared.dibs("run", "--each-line", saved(b"\n".join(names)), "--", "cat", "{}")
    assert done.stdout == "0\n1\n2\n"
    assert "its bytes are passed on unchanged" in done.stderr
