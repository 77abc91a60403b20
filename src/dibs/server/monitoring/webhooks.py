"""Calls the webhooks of jobs that have ended, at least once each."""

import asyncio
import logging
import socket
import ssl
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

import httpx
from msgspec import json

import dibs
from dibs.model.errors import InvalidError
from dibs.model.monitoring import webhook_urls
from dibs.model.monitoring.notifications import Delivery, DeliveryState, JobEnd
from dibs.model.text.escaping import chat_safe
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring.delivery import DeliveryTasks, TryResult, after_try, metric_label
from dibs.server.monitoring.job_ends import job_json
from dibs.system import clock

log = logging.getLogger(__name__)
for _library in ("httpx", "httpcore"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)  # These libraries would log each URL.

_TIMEOUT_S = 10
_MAX_CALLS, _MAX_CALLS_PER_HOST = 64, 4
_RETRYABLE_STATUSES = (408, 425, 429)


class Webhooks:
    """Queues the calls of jobs' webhooks, and makes each try."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._outbox = commit_loop.store.outbox
        self._tasks = DeliveryTasks(commit_loop, "a webhook", self._due_at, self._attempt)
        self._slots = asyncio.Semaphore(_MAX_CALLS)
        self._host_slots = defaultdict[str, asyncio.Semaphore](
            partial(asyncio.Semaphore, _MAX_CALLS_PER_HOST)
        )
        for job, number in self._outbox.pending():
            self._tasks.wake((job, number))

    def close(self) -> None:
        self._tasks.close()

    def enqueue(self, job: int, number: int) -> None:
        """Queues a webhook call. Call it inside a transaction. The call is made only if that commits."""
        self._outbox.put_delivery(job, number, Delivery(DeliveryState.PENDING, due_at=clock.now()))
        self._tasks.wake((job, number))

    def _due_at(self, key: tuple[int, int]) -> int | None:
        delivery = self._outbox.delivery(*key)
        return delivery.due_at if delivery and self._outbox.ending(*key) else None

    async def _attempt(self, key: tuple[int, int]) -> Callable[[], None]:
        job, commit_loop = key[0], self._commit_loop
        url, last, ending = (
            self._outbox.webhooks([job])[job],
            self._outbox.delivery(*key),
            self._outbox.ending(*key),
        )
        assert last and ending
        host = webhook_urls.host_of(url)
        try:
            webhook_urls.check(url, commit_loop.settings.webhook_hosts)
        except InvalidError as refusal:
            delivery = Delivery(DeliveryState.FAILED, last.tries, refusal.message)
        else:
            async with self._host_slots[host], self._slots:
                result = await post(url, ending.id, _body(commit_loop.name, job, ending))
            delivery = after_try(result, last.tries + 1)
        if delivery.state is DeliveryState.FAILED:
            log.warning(
                "gave up the webhook of job %d at %s: %s", job, host, delivery.detail, extra={"job": job}
            )
        commit_loop.counters.webhooks[metric_label(delivery)] += 1
        return partial(self._outbox.put_delivery, *key, delivery)


def _body(site: str, job: int, ending: JobEnd) -> bytes:
    cause = f" ({ending.reason})" if ending.reason and ending.reason.value != ending.state.value else ""
    text = f"Job {job} ({chat_safe(ending.name)}) at {site}: {ending.state}{cause}"
    return json.encode(
        {"id": ending.id, "event": "job.ended", "site": site, "text": text, "job": job_json(job, ending)}
    )


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


async def post(url: str, call_id: str, body: bytes) -> TryResult:
    """Makes one call to a URL that has passed `webhook_urls.check`.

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
        return DeliveryState.PENDING, _connection_fault(error)
    except (httpx.HTTPError, OSError):
        return DeliveryState.PENDING, "the exchange broke off"
    except (httpx.InvalidURL, ValueError, ExceptionGroup):
        return DeliveryState.FAILED, "the URL cannot be used"
    if 300 <= status < 400:
        return DeliveryState.FAILED, f"it answered {status}, and redirects are not followed"
    if status >= 500 or status in _RETRYABLE_STATUSES:
        return DeliveryState.PENDING, f"it answered {status}"
    return DeliveryState.DELIVERED if status < 300 else DeliveryState.FAILED, f"it answered {status}"


def _connection_fault(error: BaseException) -> str:
    """Finds why a connection failed, in the chain of errors that the HTTP library has wrapped."""
    match error:
        case ssl.SSLCertVerificationError():
            return "its certificate is not trusted"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case socket.gaierror():
            return "its host name cannot be resolved"
    cause = error.__cause__ or error.__context__
    return _connection_fault(cause) if cause else "it cannot be reached"
