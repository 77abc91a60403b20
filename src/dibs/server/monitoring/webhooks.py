"""Calls the webhooks of jobs that have ended, at least once each."""

import asyncio
import logging
import ssl
from collections import defaultdict
from functools import cache, partial

import httpx
from msgspec import json

import dibs
from dibs.model.errors import DibsError, InvalidError
from dibs.model.jobs import webhook_urls
from dibs.model.jobs.notifications import Delivery, DeliveryState, JobEnd
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import SECOND
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs.views import moment
from dibs.system import background, clock

log = logging.getLogger(__name__)

_PAUSES_S = (1, 4, 15, 60, 300, 900, 3600, 3600, 3600)
_TIMEOUT_S = 10
_MAX_CALLS, _MAX_CALLS_PER_HOST = 64, 4
_AFTER_FAILURE_S = 5
_RETRYABLE_STATUSES = (408, 425, 429)


class Webhooks:
    """Delivers each pending webhook call from a task of its own, and retries with growing pauses."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._outbox = commit_loop.store.outbox
        self._tasks: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_MAX_CALLS)
        self._host_slots = defaultdict[str, asyncio.Semaphore](
            partial(asyncio.Semaphore, _MAX_CALLS_PER_HOST)
        )
        self._closed = False
        for name in ("httpx", "httpcore"):
            logging.getLogger(name).setLevel(logging.CRITICAL)  # These libraries would log each URL.
        for job, number in self._outbox.pending():
            self._begin(job, number)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks.values():
            task.cancel()

    def enqueue(self, job: int, number: int) -> None:
        """Queues a webhook call. Call it inside a transaction. The call is made only if that commits."""
        self._outbox.put_delivery(job, number, Delivery(DeliveryState.PENDING, due_at=clock.now()))
        self._begin(job, number)

    def _begin(self, job: int, number: int) -> None:
        if not self._closed and (job, number) not in self._tasks:
            self._tasks[job, number] = background.keep_running(
                "a webhook", partial(self._deliver, job, number)
            )

    async def _deliver(self, job: int, number: int) -> None:
        outcome = None
        while not self._commit_loop.closed:
            try:
                delivery, ending = self._outbox.delivery(job, number), self._outbox.ending(job, number)
                if not (delivery and ending) or delivery.due_at is None:
                    break
                # Cap the pause, in case the clock was set back.
                await asyncio.sleep(min(max(0, delivery.due_at - clock.now()) / 1000, _PAUSES_S[-1]))
                # If the outcome cannot be written to the database, retry only the write, not the call.
                outcome = outcome or await self._call(job, ending, delivery.tries + 1)
                await self._commit_loop.transact(partial(self._outbox.put_delivery, job, number, outcome))
                outcome = None
            except DibsError:
                await asyncio.sleep(_AFTER_FAILURE_S)
        del self._tasks[job, number]

    async def _call(self, job: int, ending: JobEnd, tries: int) -> Delivery:
        url, commit_loop = self._outbox.webhooks([job])[job], self._commit_loop
        host = webhook_urls.host_of(url)
        try:
            webhook_urls.check(url, commit_loop.settings.webhook_hosts)
        except InvalidError as refusal:
            state, detail, tries = DeliveryState.FAILED, refusal.message, tries - 1
        else:
            async with self._host_slots[host], self._slots:
                state, detail = await _post(url, ending.id, _body(commit_loop.name, job, ending))
        if state is DeliveryState.PENDING and tries <= len(_PAUSES_S):
            commit_loop.counters.webhooks["retried"] += 1
            return Delivery(state, tries, detail, clock.now() + _PAUSES_S[tries - 1] * SECOND)
        if state is not DeliveryState.DELIVERED:
            state = DeliveryState.FAILED
            log.warning("gave up the webhook of job %d at %s: %s", job, host, detail, extra={"job": job})
        commit_loop.counters.webhooks[state] += 1
        return Delivery(state, tries, detail)


def _body(site: str, job: int, ending: JobEnd) -> bytes:
    cause = f" ({ending.reason})" if ending.reason and ending.reason.value != ending.state.value else ""
    # Chat services display `text`, and treat these three characters as markup.
    name = ending.name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    described = {
        "id": str(job),
        **{field: getattr(ending, field) for field in ("name", "user", "state", "reason", "exit_code")},
        "submitted_at": rfc3339(ending.submitted_at),
        "started_at": moment(ending.started_at),
        "ended_at": rfc3339(ending.ended_at),
        "tasks": ending.tasks,
    }
    text = f"Job {job} ({name}) at {site}: {ending.state}{cause}"
    return json.encode({"id": ending.id, "event": "job.ended", "site": site, "text": text, "job": described})


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _post(url: str, call_id: str, body: bytes) -> tuple[DeliveryState, str]:
    """Makes one call, and returns its state and a detail. PENDING means that it is worth retrying.

    The detail never comes from a library's error, which might quote the secret URL.
    """
    headers = {"content-type": "application/json", "user-agent": f"dibs/{dibs.__version__}"}
    try:
        # Each call has its own client, so that users share no cookies. The server's proxy settings are not
        # meant for users' calls.
        async with (
            httpx.AsyncClient(
                trust_env=False,
                follow_redirects=False,
                timeout=None,
                verify=await asyncio.to_thread(_tls_context),
            ) as client,
            asyncio.timeout(_TIMEOUT_S),
            client.stream("POST", url, content=body, headers=headers | {"webhook-id": call_id}) as response,
        ):
            status = response.status_code
    except TimeoutError:
        return DeliveryState.PENDING, f"it did not answer within {_TIMEOUT_S} s"
    except httpx.ConnectError as error:
        distrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return (
            DeliveryState.PENDING,
            "its certificate is not trusted" if distrusted else "it cannot be reached",
        )
    except (httpx.HTTPError, OSError):
        return DeliveryState.PENDING, "the exchange broke off"
    except (httpx.InvalidURL, ValueError, ExceptionGroup):
        return DeliveryState.FAILED, "the URL cannot be used"
    if 300 <= status < 400:
        return DeliveryState.FAILED, f"it answered {status}, and redirects are not followed"
    if status >= 500 or status in _RETRYABLE_STATUSES:
        return DeliveryState.PENDING, f"it answered {status}"
    return DeliveryState.DELIVERED if status < 300 else DeliveryState.FAILED, f"it answered {status}"
