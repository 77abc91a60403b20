"""Snakemake finds an executor by the name of a top-level package, and reads no entry points."""

from dibs.integrations.snakemake.executor import ExecutorSettings, common_settings
from dibs.integrations.snakemake.executor import SnakemakeExecutor as Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
