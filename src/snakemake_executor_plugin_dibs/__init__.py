"""Snakemake finds an executor by the name of a top-level package, and reads no entry points."""

from dibs.integrations.snakemake.executor import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
