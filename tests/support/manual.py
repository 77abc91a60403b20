"""The pages of the manual whose examples the tests run."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
BORROWING = DOCS / "how-to/borrow-from-slurm.md"
FUNCTIONS = DOCS / "how-to/python-functions.md"
SBATCH = DOCS / "how-to/slurm-scripts.md"
SNAKEMAKE = DOCS / "how-to/snakemake.md"
