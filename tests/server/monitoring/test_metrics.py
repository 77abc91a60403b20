import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.live_site import until
from tests.support.requirements import program


def scrape(http):
    answer = http.get("/metrics")
    assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
    subprocess.run([program("promtool"), "check", "metrics"], input=answer.content, check=True)
    return {
        " ".join((sample.name.removeprefix("dibs_"), *sample.labels.values())): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }


def test_the_figures_follow_the_work_and_no_label_is_added(cold):
    site = cold.start("--cpu", "2", "--gpu-ids", "0,1")
    with site.http() as http:
        before = scrape(http)
        site.sh("test {} != 7", array="1-200").wait()
        for _ in range(3):
            site.sh("echo same", cache=True).wait()
        long = site.sh("sleep 300", gpu=0.5, cpu=1.5, array="1-4")
        site.sh("true", hold=True)
        site.dibs("book", "add", "--at", "+1d", "--for", "1h", "--cpu", "0.5")
        until(lambda: long.refresh().state == "running")
        site.dibs("worker", "drain", site.client.workers()[0]["name"])
        after = scrape(http)
    expected = {
        "leader": 1,
        "jobs": 2,
        "tasks running": 1,
        "tasks queued": 3,
        "tasks waiting": 1,
        "claims booking": 1,
        "workers draining": 1,
        "cpus used": 1.5,
        "cpus free": 0,
        "cpus unavailable": 0.5,
        "gpus used": 0.5,
        "tasks_ended_total succeeded": 202,
        "tasks_ended_total failed": 1,
        "attempts_ended_total succeeded": 200,
        "attempts_ended_total exit": 1,
        "cache_lookups_total hit": 2,
        "cache_lookups_total miss": 1,
        "wait_seconds_count": 202,
    }
    assert {name: after[name] for name in expected} == expected
    # Only the one task that is running may have series of its own.
    added = {name for name in after if name.startswith("job_") and f" {long.id}.1 " in name}
    assert before.keys() == after.keys() - added and before["cpus free"] == 2
    for name in ("longest_wait_seconds", "wait_seconds_sum", "commit_seconds_sum", "decision_seconds_sum"):
        assert after[name] > before[name]


@pytest.mark.soak
def test_it_takes_a_token_and_a_standby_answers(fleet, postgres, receiver):
    flags = (
        "--store",
        postgres.new_database(),
        "--webhook-hosts",
        receiver.host,
        "--otlp-endpoint",
        receiver.url,
    )
    first = fleet.server(*flags, worker=True)
    assert fleet.https().get("/metrics").status_code == 401
    first.sh("true", webhook=f"{receiver.url}/hook").wait()
    until(lambda: {request.path for request in receiver.requests} == {"/hook", "/v1/traces"})
    http, second = fleet.https(fleet.token("user", "prometheus")), fleet.server(*flags, name="second")
    figures = scrape(http)
    assert (figures["leader"], figures["webhook_calls_total delivered"]) == (1, 1)
    http.base_url = second.json("server", "status")["url"]
    figures = scrape(http)
    assert figures["leader"] == 0 and "jobs" not in figures and figures["process_cpu_seconds_total"]
    report = second.dibs("doctor").stdout
    assert "stands by" in report and "1 of 1 worker ready" in report and "postgresql://" in report


def test_a_site_that_uses_no_monitoring_imports_none(cold):
    cold.start(env={"PYTHONPROFILEIMPORTTIME": "1"}).sh("true").wait()
    imported = {line.split()[-1] for line in (cold.home / "server.log").read_text().splitlines()}
    own = ("prometheus", "outbox", "webhooks", "trace_setup", "trace_export")
    assert "dibs.server.engine.commit_loop" in imported
    assert imported.isdisjoint(
        ("prometheus_client", "opentelemetry.sdk", *(f"dibs.server.monitoring.{one}" for one in own))
    )
