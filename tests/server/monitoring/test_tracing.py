import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from dibs.model.monitoring import trace_context
from tests.support.live_site import gate, kill, until

TRACE, PARENT = "ab" * 16, "cd" * 8
NO_EXTRA = "import sys; sys.modules['opentelemetry'] = None"


def received(collector):
    for request in [request for request in collector.requests if request.status == 200]:
        assert request.path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                pairs = (*resource.resource.attributes, *span.attributes)
                yield {one.key: one.value.string_value or one.value.int_value for one in pairs} | {
                    "name": span.name,
                    "trace": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parent": span.parent_span_id.hex(),
                    "start": span.start_time_unix_nano // 10**6,
                    "end": span.end_time_unix_nano // 10**6,
                    "error": span.status.message,
                }


def spans(collector, job, count):
    def found():
        return {one["id"]: one for one in received(collector) if one["dibs.job.id"] == job}

    until(lambda: len(found()) >= count)
    assert len(found()) == count
    return sorted(found().values(), key=lambda one: (one["name"], one["start"]))


def traceparent(span=PARENT, flags="01"):
    return {"TRACEPARENT": f"00-{TRACE}-{span}-{flags}"}


def environments(site):
    with closing(sqlite3.connect(site.home / "dibs.db")) as store:
        return store.execute("SELECT count(*) FROM environments").fetchone()[0]


@pytest.mark.parametrize(
    "text", ["", "x", f"00-{'0' * 32}-{PARENT}-01", f"ff-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-01-more"]
)
def test_a_traceparent_that_is_not_valid_is_ignored(text):
    assert trace_context.parse(text) is None


@pytest.mark.soak
def test_spans_join_the_submitters_trace_and_outlast_a_crash(cold, receiver):
    receiver.status = None
    site = cold.start("--cpu", "2", "--otlp-endpoint", receiver.url)
    early = site.sh("true").wait()
    until(lambda: receiver.requests)
    assert site.sh("true").wait(timeout=8).state == "succeeded"  # Sooner than an export times out.
    script = f"echo $TRACEPARENT >> seen; {gate('go')}; test $DIBS_ATTEMPT = 3"
    job = site.dibs("submit", "--retries", "1", "--shell", script, env=traceparent()).stdout.strip()
    until(Path("seen").exists)
    kill(site.server_pid)
    receiver.status = 200
    site.start("--cpu", "2", "--otlp-endpoint", receiver.url)
    Path("go").touch()
    info = site.client.job(job).wait().info
    whole, *runs, wait, _ = spans(receiver, job, 5)
    times = [
        round(1000 * datetime.fromisoformat(info[at]).timestamp()) for at in ("submitted_at", "ended_at")
    ]
    assert [whole["start"], whole["end"], whole["parent"], whole["error"]] == [*times, PARENT, "exit"]
    assert (wait["start"], wait["end"], info["trace_id"]) == (whole["start"], runs[0]["start"], TRACE)
    assert Path("seen").read_text().split() == [f"00-{TRACE}-{run['id']}-01" for run in runs]
    for span in (*runs, wait):
        assert (span["trace"], span["parent"], span["user.name"]) == (TRACE, whole["id"], info["user"])
    assert (whole["user.name"], whole["service.name"]) == (info["user"], "dibs")
    assert spans(receiver, early.id, 3)[0]["parent"] == ""
    site.dibs("retry", job)
    again = spans(receiver, job, 8)[1]
    assert (again["name"], again["parent"], again["dibs.state"]) == ("retry", whole["id"], "succeeded")


def test_the_standard_variables_set_it_up_and_a_trace_spoils_no_sharing(cold, receiver):
    variables = {
        "EXPORTER_OTLP_ENDPOINT": receiver.url,
        "EXPORTER_OTLP_HEADERS": "k=v",
        "SERVICE_NAME": "lab",
    }
    site = cold.start("--cpu", "2", env={f"OTEL_{name}": value for name, value in variables.items()})
    show = ("--shell", "echo $TRACEPARENT")
    unsampled = site.dibs("run", *show, env=traceparent(flags="00")).stdout
    assert unsampled.startswith(f"00-{TRACE}-") and unsampled.endswith("-00\n")
    assert site.dibs("run", *show, env={"TRACEPARENT": "nonsense"}).stdout.endswith("-01\n")
    assert environments(site) == 1
    outputs = {site.dibs("run", "--cache", *show, env=traceparent(span * 16)).stdout for span in "12"}
    assert len(outputs) == 1 and site.json("show", "4")["cached"]
    array = site.sh("true", array="1-300").wait()
    assert len(spans(receiver, array.id, 601)) and spans(receiver, "4", 1)[0]["service.name"] == "lab"
    assert receiver.requests[0].headers["k"] == "v" and not spans(receiver, "1", 0)

    receiver.status = 400
    site.sh("true").wait()
    until(lambda: "cannot export spans" in (site.home / "server.log").read_text())
    assert "no spans are exported" in site.dibs("doctor").stdout


@pytest.mark.parametrize(
    "wrong", [{"OTEL_ATTRIBUTE_COUNT_LIMIT": "x"}, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}]
)
def test_variables_that_cannot_be_used_do_not_stop_the_server(cold, receiver, wrong):
    cold.start("--no-worker", env=wrong | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url})
    assert "the OTEL_ variables are ignored" in (cold.home / "server.log").read_text()


def test_without_the_extra_the_setting_is_refused_and_the_variables_are_ignored(cold, receiver, patched):
    bare = patched(NO_EXTRA)
    refusal = cold.dibs("server", "start", "--otlp-endpoint", receiver.url, env=bare, status=2)
    assert "tracing extra" in refusal.stderr
    site = cold.start(env=bare | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url})
    for given in (traceparent("1" * 16), traceparent("2" * 16)):
        assert site.dibs("run", "printenv", "TRACEPARENT", env=given).stdout.strip() == given["TRACEPARENT"]
    assert environments(site) == 1 and not receiver.requests
    assert "tracing extra" in site.dibs("doctor").stdout
