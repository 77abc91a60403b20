"""The promises, checked from outside: against the store's rows and the processes themselves."""

import json
from collections import Counter

from dibs.model.jobs.pauses import while_paused
from dibs.model.records import SITE_POOLS
from dibs.model.states import Reason
from dibs.server.admin import views
from tests.simulation.world import START

_RUNNING_OUTSIDE_CLAIMS = (
    "SELECT granted, terms.terms FROM attempts a "
    "JOIN spans s ON s.job = coalesce(heir_job, a.job) AND s.first = coalesce(heir_position, position) "
    "JOIN terms ON terms.id = s.terms WHERE a.ended_at IS NULL AND started_at IS NOT NULL AND claim IS NULL"
)


def held_by(granted, pauses):
    """Returns what an attempt holds, from its row."""
    pause = json.loads(pauses or "{}").get("current", {})
    paused = "freed_at" in pause and "retaken_at" not in pause
    return dict(while_paused(json.loads(granted)) if paused else json.loads(granted))


class Checkers:
    def __init__(self, world):
        self._world = world
        self.disk = None
        self.jobs, self.bookings = set(), {}
        self.started, self._endings, self._results = set(), {}, {}
        self._began_at, self._ran_ms = {}, {}
        self.opened_at = {}
        self.wide, self.licences = None, 2
        self.broken = []
        """The server treats an exception in a commit as a failed commit, so these are gathered instead."""

    def rows(self, sql, *values):
        return self.disk.execute(sql, values).fetchall()

    def expect(self, holds, promise):
        if not holds:
            self.broken.append(f"at {self._world.now}: {promise}")

    def process_starting(self, host, start):
        key = start.key
        self._world.note("start", host.name, key)
        self.expect(key not in self.started, f"{key} started twice")
        self.started.add(key)
        self._began_at[key] = self._world.now
        if start.files and start.files.prepare and "WORLD_SIZE" not in start.variables:
            self.expect(key in host.prepared, f"{key} started where it had not prepared")
        attempts = self.rows(
            "SELECT number, worker, ended_at FROM attempts WHERE job = ? AND position = ?", *key[:2]
        )
        self.expect(
            (key[2], host.name) in [row[:2] for row in attempts], f"{key} started, and is not in the record"
        )
        self.expect(
            all(row[2] for row in attempts if row[0] < key[2]), f"{key} started before the last had ended"
        )
        for other in (
            other for one in self._world.hosts.values() for other in one.processes if other[:2] == key[:2]
        ):
            self.expect(self._results.get(min(key, other)) == Reason.LOST, f"{key} runs beside {other}")
        self.taking_capacity(host, start.grant)

    def taking_capacity(self, host, more):
        used = Counter(dict(more))
        for held in (*map(host.held, host.processes), *(step.grant for step, _, _ in host.steps.values())):
            used.update(dict(held))
        for name, has in (*host.total, *((device.resource, device.units) for device in host.devices)):
            self.expect(used[name] <= has, f"{host.name} runs more than its {name}")

    def process_ended(self, key, reason):
        self._endings[key], self._ran_ms[key] = reason, self._world.now - self._began_at[key]

    def reported(self, name, report):
        self.expect(not report.refused, f"{name} was promised more than it has")

    def committed(self):
        self._check_results()
        self._check_capacity()
        for (claim,) in self.rows("SELECT claim FROM claims WHERE closed_at IS NULL"):
            if (claim := json.loads(claim))["state"] == "active":
                self.opened_at.setdefault(claim["id"], START + self._world.now)

    def _check_results(self):
        rows = self.rows(
            "SELECT DISTINCT job, position, number, ended_at, reason, detail "
            "FROM touched LEFT JOIN attempts USING (job, position, number)"
        )
        self.disk.execute("DELETE FROM touched")
        for job, position, number, ended_at, reason, detail in rows:
            if (key := (job, position, number)) in self._results:
                self.expect(ended_at and self._results[key] == reason, f"the result of {key} has changed")
                continue
            if ended_at:
                self._results[key] = reason
            if not ended_at or reason == Reason.LOST:
                continue
            if key in self.started:
                # An attempt that was asked to requeue gets that reason, even if it then exits with 0.
                ended = key in self._endings and (
                    reason == Reason.REQUEUED or (reason is None) == (self._endings[key] is None)
                )
                self.expect(ended, f"{key} has a result that its process did not give")
            else:
                explained = reason == Reason.PREPARE or detail == "it did not reach its worker"
                self.expect(explained, f"{key} has a result and never ran")

    def _check_capacity(self):
        held = {name: Counter() for name in (*self._world.hosts, SITE_POOLS)}
        running = "started_at IS NOT NULL AND ended_at IS NULL AND claim IS NULL"
        for worker, *stored in self.rows(f"SELECT worker, granted, pauses FROM attempts WHERE {running}"):
            held[worker].update(held_by(*stored))
        for (claim,) in self.rows("SELECT claim FROM claims WHERE closed_at IS NULL"):
            if (claim := json.loads(claim)).get("holds_room"):
                held[claim["worker"]].update(dict(claim["grant"]))
        for name, host in self._world.hosts.items():
            self.expect(held[name]["cpu"] <= dict(host.total)["cpu"], f"{name} is promised too many CPUs")
            self.expect(
                held[name]["gpu:0"] <= sum(gpu.units for gpu in host.devices[:1]),
                f"{name}'s GPU is promised twice",
            )
        drawn = sum(
            dict(json.loads(granted)).get("licence", 0)
            for granted, spec in self.rows(_RUNNING_OUTSIDE_CLAIMS)
            if json.loads(spec).get("claim")
        )
        self.expect(drawn <= held[SITE_POOLS]["licence"], "jobs draw more licences than are booked")
        in_use = sum(one["licence"] for one in held.values()) - drawn
        self.expect(in_use <= self.licences, "too many licences are in use")

    def unknown_is_not_free(self, site, silent):
        for view in views.workers(site.view, site.gateway.sessions):
            self.expect(
                view.name not in silent or not view.free["cpu"], f"{view.name} is silent, and shown as free"
            )

    def wide_submitted(self, job):
        self.wide = job

    def queued(self):
        return self.rows("SELECT total(queued) FROM jobs")[0][0]

    def not_overtaken(self, by):
        """Later jobs may start while the wide one's worker drains, but not without end."""
        if self.wide and not any(key[0] == self.wide for key in self.started):
            later = sum(key[0] > self.wide for key in self.started)
            self.expect(later <= by, f"job {self.wide} has been overtaken {later} times")

    def drained(self):
        return not self.rows("SELECT 1 FROM jobs WHERE ended_at IS NULL LIMIT 1") and all(
            host.is_idle() for host in self._world.hosts.values()
        )

    def at_the_end(self):
        self.expect(
            self.drained(), f"these never ended: {self.rows('SELECT id FROM jobs WHERE ended_at IS NULL')}"
        )
        self.expect(
            self.jobs <= {job for (job,) in self.rows("SELECT id FROM jobs")}, "an acknowledged job is gone"
        )
        self.expect(self.started <= self._results.keys(), "a process ran that the record has no attempt for")
        for job, position in self.rows(
            "SELECT coalesce(source_job, job), coalesce(source_position, first) "
            "FROM spans WHERE state = 'succeeded'"
        ):
            ran = [key for key in self.started if key[:2] == (job, position)]
            self.expect(
                any(self._results[key] is None for key in ran), f"{job}.{position} succeeded without running"
            )
        claims = {
            claim["id"]: claim
            for (row,) in self.rows("SELECT claim FROM claims")
            for claim in [json.loads(row)]
        }
        told = " ".join(notice for (notice,) in self.rows("SELECT notice FROM notices"))
        for booking in self.bookings:
            kept = booking in self.opened_at or f"{claims.get(booking, {}).get('kind')} {booking}:" in told
            self.expect(booking in claims and kept, f"booking {booking} never opened, and nobody was told")

    def nothing_was_lost(self):
        lost = [key for key, reason in self._results.items() if reason == Reason.LOST]
        self.expect(not lost, f"{lost} did not outlive an outage")

    def run_times_were_recorded(self):
        for *key, recorded_ms in self.rows(
            "SELECT job, position, number, ended_at - started_at FROM attempts"
        ):
            if (ran_ms := self._ran_ms.get(tuple(key))) is not None:
                self.expect(
                    abs(recorded_ms - ran_ms) <= 1000, f"{key} ran {ran_ms} ms, and not {recorded_ms}"
                )

    def bookings_opened_on_time(self):
        for booking, start in self.bookings.items():
            self.expect(
                self.opened_at.get(booking, 0) - start in range(100), f"booking {booking} opened late"
            )
