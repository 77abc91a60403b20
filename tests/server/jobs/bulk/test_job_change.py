"""A stored piece is carried out even if the site has changed since its request was checked."""

from contextlib import closing
from unittest.mock import Mock

from dibs.config.settings import Settings
from dibs.core.events import Target, UpdateJob
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import HOUR
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs.bulk.job_change import JobChange
from dibs.server.jobs.submit import Submission, validated_jobs
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.support.fake_site import START


def test_an_update_leaves_out_only_the_tasks_that_it_may_no_longer_change_and_says_so():
    ada, timers = Principal("ada", admin=False), Mock(now=lambda: START, steady=lambda: 0)
    with closing(store := Store(open_database("db"))), store.transaction():
        site = CommitLoop("lab", store, Settings(), timers, Mock(), Mock())
        array = JobSpec(command=["true"], array="1-3", time="2h", wait_for_worker=True)
        job = Submission(site, ada, validated_jobs(site, ada, Workflow({"": array}))).commit()[""]
        site.apply(UpdateJob(Target(job, 1), limit_ms=HOUR, admin=True, binding=True))
        longer = UpdateJob(Target(job), extra_ms=HOUR)
        JobChange("update", ada, targets=[Target(job, 0, NEVER)], update=longer).carry_out_piece(site)
        assert [one.spec.limit_ms // HOUR for one in site.view.task_ranges(Target(job))] == [3, 1, 3]
        (notice,) = store.take_notices("ada")
    assert notice.startswith(f"job {job}: the update left out 1 task: an admin set")
