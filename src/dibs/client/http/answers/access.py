"""The types of the answers about tokens, users and peers."""

from typing import Generic, TypedDict, TypeVar

from dibs.client.http.answers.jobs import CountJson

T = TypeVar("T")


class TokenJson(TypedDict):
    id: str
    role: str
    user: str | None
    worker: str | None
    joined_with: str | None
    created_at: str
    expires_at: str | None
    require: list[str]
    priority: int
    invited: str | None
    resource: dict[str, int]


class NewTokenJson(TokenJson):
    token: str
    notes: list[str]


class IdentityJson(TypedDict):
    site: str
    role: str
    user: str | None


class BuildAccessJson(TypedDict):
    address: str
    certificate: str
    token: str | None
    cpus: int


class UserJson(TypedDict):
    user: str
    role: str
    access: list[str]
    tokens: list[str]
    revoked_at: str | None
    revoked_by: str | None
    running: int
    queued: int
    claims: int
    groups: list[str]


class UserRevocationJson(TypedDict):
    user: UserJson
    revoked_tokens: list[str]
    kept_tokens: list[str]


class PeerJson(TypedDict):
    name: str
    address: str
    state: str
    reachable: bool
    status: str | None
    last_heard_at: str | None
    clock_offset_s: float
    version: str | None
    age_s: float | None
    workers: int | None
    watchers: int
    borrows_as: str | None
    introduced: bool | None
    notes: list[str]


class RemovedPeerJson(CountJson):
    notes: list[str]


class IntroducedSiteJson(TypedDict):
    name: str
    contact: str
    fingerprint: str
    introduced_by: list[str]
    peer: str | None


class GatheredJson(TypedDict, Generic[T]):
    items: list[T]
    partial: bool
    failed: dict[str, str]
