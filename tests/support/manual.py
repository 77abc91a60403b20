"""The pages of the manual, and a reader for the terminal sessions that they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
BORROWING = DOCS / "how-to/borrow-from-slurm.md"
FUNCTIONS = DOCS / "how-to/python-functions.md"
SBATCH = DOCS / "how-to/slurm-scripts.md"
SNAKEMAKE = DOCS / "how-to/snakemake.md"


def sessions(page):
    """Each command of the page's `console` blocks, with the output that the page shows for it."""
    shown = "".join(re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL))
    return re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", shown, re.MULTILINE)
