"""Checks that the links, commands, flags and source paths in the manual exist, and that it omits none."""

import re
import shlex
from functools import cache

import click
import pytest
from markdown_it import MarkdownIt

from dibs.cli.main import cli
from tests.support.manual import DOCS, ROOT

MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
SOURCE_FOLDERS = ["src", "tests", "benchmarks", "examples", "docs", ".ci"]
# On these pages, a flag that stands by itself may belong to Slurm or Snakemake.
ABOUT_OTHER_PROGRAMS = {
    "bazel.md",
    "remote-execution.md",
    "sbatch.md",
    "srun.md",
    "slurm-scripts.md",
    "providers.md",
    "snakemake.md",
}
ABOUT_OTHER_PROGRAMS |= {"coming-from-slurm.md", "slurm-commands.md"}
# On these pages, a file name without a folder is one of the project's, and not the reader's `train.py`.
ABOUT_THE_SOURCE = {"architecture.md", "CONTRIBUTING.md"}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def links(page):
    """The file and the anchor of each link or image that points into the repository."""
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    local = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def inline_code(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def shell_code(page):
    """The page's inline code, and the lines of its shell blocks without the output that they show."""
    blocks = [token for token in tokens(page) if token.type == "fence"]
    return inline_code(page) + [
        line
        for block in blocks
        for line in block.content.splitlines()
        if block.info == "sh" or (block.info == "console" and line.startswith("$ "))
    ]


def subcommands(command):
    if not isinstance(command, click.Group):
        return {}
    context = click.Context(command)
    return {name: command.get_command(context, name) for name in command.list_commands(context)}


def flags(command):
    return {"--help", "-h"} | {
        name for one in command.params for name in (*one.opts, *one.secondary_opts) if name.startswith("-")
    }


@cache
def all_flags(command):
    return flags(command).union(*map(all_flags, subcommands(command).values()))


def unknown_words(code):
    """The subcommands and flags that dibs lacks, among those of each `dibs` command in a line of shell."""
    unknown = []
    for start in re.finditer(r"(?:^|\$ |\$\(|[|&;] )dibs (?=\S)", code):
        command = cli
        for word in shlex.split(re.split(r" -- | [|>#&] |[();]", code[start.end() :])[0]):
            if word.startswith("-"):
                unknown += [] if re.fullmatch(r"-\d*", word) or word in flags(command) else [word]
            elif word.isupper():
                continue
            elif choices := subcommands(command):
                if word not in choices:
                    return [*unknown, word]
                command = choices[word]
    return unknown


@cache
def source_paths():
    paths = [path for name in SOURCE_FOLDERS for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return [path for path in (*paths, *ROOT.glob("*.*")) if "__pycache__" not in path.parts]


def names_source(page, word):
    if not re.fullmatch(r"\.?[\w*][\w./*-]*", word):
        return False
    folder, slash, _ = word.partition("/")
    if slash and (folder in SOURCE_FOLDERS or (ROOT / "src/dibs" / folder).is_dir()):
        return True
    return word.endswith((".py", ".sql", ".js")) and (bool(slash) or page.name in ABOUT_THE_SOURCE)


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_in_the_index():
    index = DOCS / "README.md"
    assert set(MANUAL) - {index} - {target for target, _ in links(index)} == set()


@every_page
def test_the_commands_and_flags_that_it_shows_exist(page):
    assert {code: unknown for code in shell_code(page) if (unknown := unknown_words(code))} == {}
    if page.name not in ABOUT_OTHER_PROGRAMS:
        alone = {found[0] for code in inline_code(page) if (found := re.match(r"--\w[\w-]*", code))}
        assert alone - all_flags(cli) == set()


@pytest.mark.parametrize(
    ("code", "unknown"),
    [
        ("dibs submit --cpu 2 -- make --jobs 2", []),
        ("dibs sumbit", ["sumbit"]),
        ("id=$(dibs lease take --for 1h)", ["--for"]),
        ("find . | dibs submit --each-lines - -- gzip {}", ["--each-lines"]),
        ("$ dibs book remove 3", ["remove"]),
    ],
)
def test_a_wrong_command_or_flag_is_noticed(code, unknown):
    assert unknown_words(code) == unknown


@every_page
def test_the_source_paths_that_it_names_exist(page):
    """A path may leave out its first folders, as `core/scheduler.py` leaves out `src/dibs`."""
    named = {word for code in shell_code(page) for word in code.split() if names_source(page, word)}
    assert {word for word in named if not any(path.match(word) for path in source_paths())} == set()


def test_the_reference_lists_every_command():
    listed = inline_code(DOCS / "reference/commands.md")
    assert [name for name in subcommands(cli) if f"dibs {name}" not in listed] == []


def test_the_reference_lists_every_job_option():
    listed = {code.split()[0] for code in inline_code(DOCS / "reference/job-options.md")}
    assert flags(subcommands(cli)["run"]) - listed == {"--help", "-h"}


def test_the_reference_lists_every_setting():
    listed = {"--" + key.replace("_", "-") for key in inline_code(DOCS / "reference/settings.md")}
    start = subcommands(subcommands(cli)["server"])["start"]
    assert flags(start) - listed == {"--help", "-h", "--foreground", "--yes"}
