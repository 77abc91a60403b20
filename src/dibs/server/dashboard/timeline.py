"""Builds the timeline, which shows who holds which resources on each worker over a period."""

import re
from collections.abc import Iterator
from functools import lru_cache

from dibs.core.view import (
    Worker,
)
from dibs.model.records import SITE_POOLS, Claim, display_name
from dibs.model.resources import Amounts, amounts_to_json, device_ids
from dibs.model.states import LIVE_CLAIM
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.server.admin import views
from dibs.server.api.ids import task_id
from dibs.server.dashboard.bars import Stretch, past, running
from dibs.server.dashboard.schemas import Bar, Track
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.fleet.schemas import DeviceView
from dibs.system import clock

_CLOSED_CLAIMS, _CLAIMS_PER_WORKER = 3000, 300
_JOBS_PER_BAR = 20


@lru_cache(50_000)
def _natural_key(name: str) -> tuple[str | int, ...]:
    """Returns a key for natural sorting, which puts gpu2 before gpu10."""
    return tuple(int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", name)))


def _time_or_none(moment: int) -> str | None:
    return None if moment >= NEVER else rfc3339(moment)


class Tracks:
    """Builds the timeline's tracks, one for each worker, for a single request."""

    def __init__(self, commit_loop: CommitLoop, start: int, end: int, step_ms: int) -> None:
        self._commit_loop = commit_loop
        self._start, self._end, self._step_ms = start, end, step_ms
        self._claims: dict[str, list[Claim]] = {}
        closed = commit_loop.store.history.closed_claims(start, _CLOSED_CLAIMS)
        self._partial = len(closed) == _CLOSED_CLAIMS
        for claim in (*commit_loop.view.claims.values(), *closed):
            if claim.worker and claim.start < end and self._end_of(claim) > max(start, claim.start):
                pooled = not claim.site and self._pooled(claim.grant)
                for name in {display_name(claim.worker), *([SITE_POOLS] if pooled else [])}:
                    self._claims.setdefault(name, []).append(claim)

    def _pooled(self, grant: Amounts) -> Amounts:
        return tuple(pair for pair in grant if pair[0] in self._commit_loop.view.pools.total)

    def _end_of(self, claim: Claim) -> int:
        return min(self._commit_loop.view.end_of(claim), claim.ended_at or NEVER)

    def names(self, search: str) -> list[str]:
        """Returns the workers whose name, labels or GPU models contain `search`.

        The track of the site's resources follows them, and peers' workers come last.
        """
        search = search.strip().casefold()

        def wanted(worker: Worker) -> bool:
            labels = (f"{key}={value}" for key, value in worker.labels.items())
            models = (device.model or "" for device in worker.machine.devices)
            return any(search in text.casefold() for text in (*labels, *models))

        own = [name for name, one in self._commit_loop.view.workers.items() if not search or wanted(one)]
        at_peers = [
            name for name, claims in self._claims.items() if claims[0].site and search in name.casefold()
        ]
        pooled = any(
            search in f"{SITE_POOLS} {name}".casefold() for name in self._commit_loop.view.pools.total
        )
        return sorted(own, key=_natural_key) + [SITE_POOLS] * pooled + sorted(at_peers, key=_natural_key)

    def track(self, name: str) -> Track | None:
        """Returns a worker's track, or None if the worker has been removed since `names` listed it."""
        view, claims = (
            self._commit_loop.view,
            sorted(self._claims.get(name, ()), key=lambda claim: claim.start),
        )
        partial, claims = self._partial or len(claims) > _CLAIMS_PER_WORKER, claims[:_CLAIMS_PER_WORKER]
        bars = [self._claim(claim) for claim in claims]
        if name == SITE_POOLS:
            return self._site_track(bars, partial)
        if worker := view.workers.get(name):
            shown = views.worker_view(worker, self._commit_loop.gateway.sessions)
            bars += [*self._runs(name, worker), *self._plans(worker)]
            return Track(name, shown.state, shown.total, shown.free, shown.devices, bars, partial)
        if not (claims and claims[0].site):
            return None
        for proxy in (claim.worker or "" for claim in claims if claim.start <= clock.now()):
            bars += self._runs(proxy, view.proxies.get(proxy))
        gpus = {gpu.id: gpu for claim in claims for gpu in claim.devices}
        devices = [DeviceView(gpu.id, gpu.model, gpu.mem_bytes, 0, False) for gpu in gpus.values()]
        devices.sort(key=lambda device: _natural_key(device.id))
        return Track(name, "peer", {}, {}, devices, bars, partial)

    def _site_track(self, claims: list[Bar], partial: bool) -> Track:
        """Shows the claims and the running jobs that hold the site's resources, each with only that part."""
        pools = self._commit_loop.view.pools
        bars = claims + self._bars(running(pools, self._start, self._end))
        for bar in bars:
            bar.granted, bar.devices = {n: bar.granted[n] for n in pools.total if n in bar.granted}, []
        return Track(SITE_POOLS, "site", dict(pools.total), dict(pools.free), [], bars, partial)

    def _claim(self, claim: Claim) -> Bar:
        live = claim.state in LIVE_CLAIM
        return Bar(
            kind=claim.kind.value,
            id=str(claim.id),
            name=claim.name,
            user=claim.user,
            state=claim.state,
            start=rfc3339(claim.start),
            end=_time_or_none(self._end_of(claim) if live else min(claim.end, claim.ended_at or NEVER)),
            granted=amounts_to_json(claim.grant),
            devices=device_ids(claim.grant),
            recurs=claim.recurs,
        )

    def _runs(self, name: str, worker: Worker | None) -> list[Bar]:
        history, devices = self._commit_loop.store.history, len(worker.machine.devices) if worker else 0
        stretches = past(history, name, devices, self._start, self._end, self._step_ms)
        stretches += running(worker, self._start, self._end) if worker else []
        return self._bars(stretches)

    def _bars(self, stretches: list[Stretch]) -> list[Bar]:
        titles = self._commit_loop.store.history.titles(
            {job for one in stretches if len(one.jobs) <= _JOBS_PER_BAR for job in one.jobs}
        )
        return [self._run(one, titles) for one in stretches]

    def _run(self, one: Stretch, titles: dict[int, tuple[str, str]]) -> Bar:
        job, alone = min(one.jobs), len(one.jobs) == 1
        users = {titles[job][0] if job in titles else None for job in one.jobs}
        return Bar(
            kind="run",
            id=task_id(self._commit_loop.store, job, one.position)
            if one.count == 1
            else str(job)
            if alone
            else None,
            name=titles[job][1] if alone else None,
            user=users.pop() if len(users) == 1 else None,
            state=one.state,
            start=rfc3339(one.start),
            end=_time_or_none(one.end),
            granted=amounts_to_json(one.grant),
            devices=list(one.devices),
            count=one.count,
            inside=str(one.claim) if one.claim else None,
            may_outlast=one.own_end > 0,
            own_end=_time_or_none(one.own_end or NEVER),
        )

    def _plans(self, worker: Worker) -> Iterator[Bar]:
        now, commit_loop = clock.now(), self._commit_loop
        if (closing := max(now, worker.ends_at)) < self._end:
            provider = worker.allocation.provider if worker.allocation else None
            yield Bar(kind="closing", name=provider, start=rfc3339(closing), end=None, granted={}, devices=[])
        for earmark in commit_loop.view.earmarks(worker.name):
            spec, start = earmark.lane.spec, max(now, earmark.start)
            end = min(NEVER, start + spec.claim_ms)
            if (now if start == NEVER else start) < self._end and end > self._start:
                grant = earmark.expected_grant(start, end)
                yield Bar(
                    kind="earmark",
                    id=str(earmark.job),
                    name=head_name(commit_loop, earmark.job),
                    user=spec.user,
                    state="waiting" if spec.lease else "queued",
                    start=_time_or_none(start),
                    end=_time_or_none(end),
                    granted=amounts_to_json(grant),
                    devices=device_ids(grant),
                )


def head_name(commit_loop: CommitLoop, head: int) -> str | None:
    lease = commit_loop.view.claims.get(head)
    return lease.name if lease else commit_loop.store.history.titles({head})[head][1]
