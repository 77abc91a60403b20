"""Builds the requests with which commands and clients select jobs, and then list or change those."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from dibs.client import handles, options
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest
from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError, check_keys

if TYPE_CHECKING:
    from dibs.client.http.answers import ChangedJson, JobJson, SelectedJson


class Filters(TypedDict, total=False):
    name: str | None
    user: str | None
    all_users: bool
    state: str | Iterable[str] | None
    since: options.Moment
    build: str | None


class RetryOptions(Filters, options.NeedsOptions, total=False):
    pass


def named(jobs: options.JobRefs) -> list[str] | None:
    """Returns the ids that limit a selection, or None for an empty list, which selects nothing."""
    return [] if jobs is None else options.ids(jobs) or None


def is_needed(ids: Sequence[str], filters: Mapping[str, Any]) -> bool:
    """Whether the server has to find the jobs, or the ids alone already name them."""
    return not ids or any("-" in text for text in ids) or bool(_given(filters))


def _given(filters: Mapping[str, Any]) -> requests.Json:
    check_keys(filters, Filters.__annotations__)
    return {name: value for name, value in filters.items() if value not in (None, False, ())}


def find(
    purpose: str, ids: Sequence[str], filters: Mapping[str, Any], **more: object
) -> "ApiRequest[SelectedJson]":
    body = _given(filters)
    if "state" in body:
        body["states"] = options.texts(body.pop("state"))
        if not body["states"]:
            raise InvalidError("the list of states is empty", "leave out state to select every state")
    if (since := body.get("since")) is not None:
        text = options.plain(since) if isinstance(since, timedelta) else options.moment(since)
        body |= {"since": text, "timezone": options.local_zone()}
    return requests.select({"purpose": purpose, "ids": list(ids), **body, **more})


def pages(found: "SelectedJson") -> Iterator["ApiRequest[list[JobJson]]"]:
    ids = found["ids"]
    return (requests.describe(ids[at : at + limits.PAGE]) for at in range(0, len(ids), limits.PAGE))


def to_wait_for(ids: Sequence[str], filters: Mapping[str, Any]) -> "ApiRequest[SelectedJson]":
    """A name also finds the jobs that have ended, so that one which failed at once is not overlooked."""
    return find("wait", ids, filters, ended=filters.get("name") is not None)


def awaited(found: "SelectedJson", ids: Sequence[str], filters: Mapping[str, Any]) -> list[str]:
    """Returns the ids to wait for. A name or a range that finds nothing must not pass for success."""
    if not found["ids"] and (ids or filters.get("name") is not None):
        raise NotFoundError(
            "no job matches, so there is nothing to wait for", "; ".join(found["notes"]) or None
        )
    return found["ids"]


class Change(NamedTuple):
    """A command that changes jobs, before it is known which."""

    verb: str
    build: Callable[[list[str]], "ApiRequest[ChangedJson]"]
    failed_for: str | None = None

    def find(self, ids: Sequence[str], filters: Mapping[str, Any]) -> "ApiRequest[SelectedJson]":
        return find(self.verb, ids, filters, reason=self.failed_for)

    def of(self, search: "ApiRequest[SelectedJson]", found: "SelectedJson") -> "ApiRequest[ChangedJson]":
        """Returns the request that changes what was found, as far as that is still in the states sought."""
        return self.build(found["ids"]).with_states((search.body or {}).get("states", []))


def cancel(force: bool, reason: str | None) -> Change:
    return Change("cancel", partial(requests.cancel, force=force, reason=reason))


def hold(reason: str | None) -> Change:
    return Change("hold", partial(requests.hold, reason=reason))


def unhold() -> Change:
    return Change("unhold", partial(requests.act, "unhold"))


def pause(reason: str | None) -> Change:
    return Change("pause", partial(requests.pause, reason=reason))


def resume() -> Change:
    return Change("resume", partial(requests.act, "resume"))


def retry(
    reason: str | None, time: options.Duration, given: Mapping[str, Any]
) -> tuple[Change, requests.Json]:
    """Divides the keywords of a retry into the change, which has the needs, and the filters."""
    check_keys(given, RetryOptions.__annotations__)
    filters = {name: value for name, value in given.items() if name in Filters.__annotations__}
    needs = {name: value for name, value in given.items() if name not in filters}
    return Change("retry", partial(handles.retry, reason=reason, time=time, needs=needs), reason), filters
