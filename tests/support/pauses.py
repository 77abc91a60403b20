"""Watches the pauses of real jobs."""

import psutil

from tests.support.live_site import until


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def await_phase(job, phase):
    """Waits until a job's pause is in a phase, or for None until it has no pause."""
    until(lambda: (job.refresh().info["pause"] or {}).get("phase") == phase, 60)
    return job.info["pause"]


def pause_and_resume(site, job, pid):
    """Checks with the commands that a job's process stops and goes on."""
    assert site.dibs("pause", job).stderr == "" and is_stopped(pid)
    assert site.dibs("resume", job).stderr == "" and not is_stopped(pid)
