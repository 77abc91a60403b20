import warnings
from pathlib import Path

import pytest

from dibs.client.readers import documents, item_lists
from dibs.config import load
from dibs.integrations.sbatch import directives
from dibs.model.errors import InvalidError
from dibs.sim import traces
from dibs.system import sheets
from dibs.system.home import Home
from dibs.system.text_files import BYTES, decode

NAMES = {
    "utf-16": "UTF-16",
    "utf-32": "UTF-32",
    "utf-16-le": "UTF-16-LE",
    "utf-16-be": "UTF-16-BE",
    "cp1252": "Windows-1252",
}
# Such files are too short, or too unlike prose, for charset-normalizer to judge by its scores.
SHORT = [
    "García\n",
    "é\nà\nñ\n",
    "£3\r\n“q”\r\nx1",
    "5°C;€5\n",
    "Zoë\r\n",
    "ÉTÉ\tØre\n",
    "# coding: koi8-r é\n",
    "é\n",
    "\x1b[1mcafé\x1b[0m\n",
]
LONG = ["plain\n" * 100_000 + "é\n", "plain\n" * 100_000 + "é"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", [*SHORT, "", "{}", "#x\n$1\n", "+/v8\n", "日本語", "😀 → ✓\n", "\x1b[0m\n"])
def test_utf_8_is_read_as_such_however_little_it_looks_like_prose(text, encoding):
    assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize("text", SHORT + LONG, ids=range(len(SHORT + LONG)))
def test_another_encoding_is_detected_and_named_in_a_warning(text, encoding):
    with pytest.warns(UnicodeWarning, match=f"file is not UTF-8, and was read as {NAMES[encoding]};"):
        assert decode(text.encode(encoding), "file") == text


@pytest.mark.filterwarnings("ignore::UnicodeWarning")
@pytest.mark.parametrize("encoding", ["utf-8", *NAMES])
def test_the_ctrl_z_that_ends_a_dos_file_is_dropped(encoding):
    assert decode("Müller\r\n\x1a".encode(encoding), "file") == "Müller\r\n"


def test_a_command_that_starts_the_server_does_not_load_the_detector_for_an_ascii_config(cold):
    Path(cold.env["DIBS_HOME"]).mkdir(0o700, exist_ok=True)
    Path(cold.env["DIBS_HOME"], "config.toml").write_text("cpu = 1\n")
    imports = cold.dibs("ls", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "dibs.system.text_files" in imports
    assert "charset_normalizer" not in imports


@pytest.mark.filterwarnings("error")
def test_an_encoding_that_is_given_is_used_without_a_warning():
    assert decode("日本語".encode("shift-jis"), "file", "Shift-JIS") == "日本語"
    assert decode(b"caf\xe9", "file", BYTES) == "caf\udce9"


@pytest.mark.parametrize(
    ("content", "encoding", "words"),
    [
        (b"./first\0./second1\0", None, "NUL characters"),
        ("a\nb\n".encode("utf-16")[:-1], None, "line 1 is not valid"),
        (b"\xef\xbb\xbfa\n\xe9\n", None, "line 2 is not valid utf-8"),
        (b"Jos\xe9\nJos\xc3\xa9\n", None, "line 1 is not valid utf-8"),
        (b"a\n\x81\n", None, "line 2 is not valid utf-8"),
        (b"a\n\xe9\n", "ascii", "line 2 is not valid ascii"),
        (b"a\n", "klingon", "not a text encoding"),
    ],
)
def test_what_would_be_garbled_is_refused(content, encoding, words):
    with pytest.raises(InvalidError, match=words):
        decode(content, "file", encoding)


KINDS = {
    "list": (item_lists.read_lines, "a\nb\n"),
    "sheet.csv": (sheets.read_rows, "a,b\n1,2\n"),
    "jobs.toml": (documents.read, "a = 1\nb = 2\n"),
    "jobs.yaml": (documents.read, "a: |\n  1\n  2\n"),
    "jobs.json": (documents.read, '{\n"a": 1}\n'),
    "config.toml": (lambda path: load.settings(Home("."), {}), 'cpu = 3\nmem = "1GiB"\n'),
    "job.sh": (directives.read_script, "#!/bin/sh\n#SBATCH -t 5\ntrue\n"),
    "trace.swf": (traces.read, "; MaxProcs: 4\n1 0 0 5 2 -1 -1 2 9 -1 1 1 1 -1 -1 -1 -1 -1\n"),
}


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_takes_the_same_encodings_and_line_endings(name, encoding, newline):
    read, text = KINDS[name]
    Path(name).write_text(text)
    clean = read(name)
    Path(name).write_text(text, encoding, newline=newline)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert read(name) == clean
    assert len(warned) == (encoding in NAMES)
