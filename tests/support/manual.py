"""The pages of the manual whose examples the tests run."""

from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BORROWING = DOCS / "borrowing.md"
FUNCTIONS = DOCS / "functions.md"
SBATCH = DOCS / "sbatch.md"
SNAKEMAKE = DOCS / "snakemake.md"
