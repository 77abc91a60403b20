"""Requests workers from providers such as Slurm, and releases them, as the scheduler plans.

`SchedulerView.plan_allocations` makes the decisions. An allocation is stored in the database before it is
requested, and its provider lists it under its name. Any allocation that is listed but is not in the database
is released, so no crash can leak one. A request and a listing never run at the same time.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import json
from msgspec.structs import replace

from dibs.config.settings import AllocationSettings
from dibs.core.events import Allocated, Event, Lost, ProviderFailed, ProviderRecovered, Remove
from dibs.core.view import (
    AllocationReview,
    updated_allocation,
)
from dibs.model.access.roles import Role
from dibs.model.errors import DibsError
from dibs.model.providers import OWN_MEM_BYTES, POLL_MS, Allocation, Listed, Portion, Provider
from dibs.model.text.units import MINUTE, SECOND
from dibs.providers.driver import AllocationRequest, Driver
from dibs.providers.slurm import Slurm
from dibs.server.admin import token_routes
from dibs.server.api import token_cache
from dibs.server.api.principal import Principal
from dibs.server.logs import final_copy
from dibs.server.process.state import LeaderServices, RequestContext, ServerProcess
from dibs.system import background, clock

log = logging.getLogger(__name__)

T = TypeVar("T")

_DRIVERS: dict[str, Callable[[str], Driver]] = {"slurm": Slurm}
_POLL_AFTER_LAST_MS = 10 * MINUTE
"""How long a provider is still polled after the last allocation, in case a request is answered late."""


async def borrow(process: ServerProcess, leader: LeaderServices) -> None:
    """Runs an autoscaler for each type of provider, until cancelled."""
    view = leader.commit_loop.view
    types = {one.type for one in view.providers.values()} | {a.type for a in view.allocations.values()}
    await asyncio.gather(*(_Autoscaler(process, leader, one).run() for one in types))


class _Autoscaler:
    """Polls, requests and releases the allocations of all the providers of one type."""

    def __init__(self, process: ServerProcess, leader: LeaderServices, kind: str) -> None:
        self._process = process
        self._leader = leader
        self._commit_loop = leader.commit_loop
        self._type = kind
        self._driver = _DRIVERS[kind](process.fingerprint.hex()[:8])
        self._context = RequestContext(process, Principal(process.owner, admin=True), None)
        self._providers = [one for one in process.settings.policy.providers if one.type == kind]
        self._poll_ms = min((one.poll_ms for one in self._providers), default=POLL_MS)
        self._review = AllocationReview(kind)
        self._poll_at = self._active_at = clock.steady()
        self._listing_error: str | None = ""
        """The error of the last listing, or None if it succeeded. Nothing is requested until one succeeds."""
        self._online: set[str] = set()
        self._removals: dict[str, asyncio.Task[None]] = {}

    @property
    def _allocations(self) -> dict[str, Allocation]:
        return {
            name: one for name, one in self._commit_loop.view.allocations.items() if one.type == self._type
        }

    async def run(self) -> None:
        try:
            while True:
                again = False
                try:
                    if self._poll_due():
                        await self._poll()
                    again = await self._carry_out_plan()
                except DibsError as error:
                    log.warning("autoscaler: %s", error)
                except Exception:
                    log.exception("the autoscaler failed")
                await asyncio.sleep(0 if again else min(SECOND, self._poll_ms) / SECOND)
        finally:
            for task in self._removals.values():
                task.cancel()

    async def _commit_with_tokens(self, step: Callable[[], T]) -> T:
        return await token_routes.change_tokens(self._context, step)

    async def _apply(self, event: Event) -> None:
        await self._commit_loop.transact(partial(self._commit_loop.apply, event))

    def _poll_due(self) -> bool:
        """Returns True if the poll interval has passed, or a borrowed worker has connected or disconnected.

        A worker that has just connected is waiting to learn when its allocation ends. A worker that has
        disconnected may have reached that end.
        """
        now, allocations, before = clock.steady(), self._allocations, self._online
        self._online = allocations.keys() & self._commit_loop.gateway.sessions.open.keys()
        if allocations or self._listing_error is not None:
            self._active_at = now
        return self._online != before or self._poll_at <= now < self._active_at + _POLL_AFTER_LAST_MS

    async def _poll(self) -> None:
        asked_at = clock.now()
        try:
            listing = await self._driver.mine()
        except DibsError as error:
            self._listing_error = error.message
            for provider in self._providers:
                await self._apply(ProviderFailed(provider.name, error.message))
            raise
        finally:
            self._poll_at = clock.steady() + self._poll_ms
        if self._listing_error:
            await self._apply(ProviderRecovered(self._listing_error))
        self._listing_error = None
        # The commit also proves that this server was still the leader after the listing. So an unknown
        # allocation in the listing cannot be one that a later leader has requested.
        ended, unwanted = await self._commit_with_tokens(partial(self._apply_listing, listing, asked_at))
        for one in ended:
            await self._clean_up_ended(one)
        if unwanted:
            await self._driver.give_back(unwanted)

    def _apply_listing(self, listing: list[Listed], asked_at: int) -> tuple[list[Allocation], list[str]]:
        """Updates the stored allocations from a provider's listing. Call it inside a step.

        Returns the allocations that have ended, and the provider's ids of those that must be released.
        """
        commit_loop, ended, done = self._commit_loop, [], []
        for name, old in self._allocations.items():
            worker = commit_loop.view.workers.get(name)
            if listed := next(
                (one for one in listing if one.name == name and old.id in (None, one.id)), None
            ):
                if (new := updated_allocation(old, listed, asked_at)) != old:
                    commit_loop.apply(Allocated(name, new))
                done += [listed.id] * (
                    old.returning and not worker and name not in self._process.token_cache.workers
                )
                continue
            ended.append(replace(old, used=old.used or bool(worker and worker.used_at)))
            if worker and not worker.lost:
                commit_loop.apply(Lost(name))
            self._dismiss(name)
            commit_loop.apply(Allocated(name, None))
        return ended, done + [one.id for one in commit_loop.view.unknown_allocations(listing)]

    def _dismiss(self, name: str) -> None:
        """Removes an allocation's worker and revokes its credential. Call it inside a step."""
        if name in self._commit_loop.view.workers:
            self._commit_loop.apply(Remove(name))
        self._commit_loop.gateway.dismiss(name)
        if token := self._process.token_cache.workers.get(name):
            token_routes.revoke(self._context, [token], audited=False)

    async def _clean_up_ended(self, one: Allocation) -> None:
        failed = one.id is not None and not one.returning
        why = await self._driver.clean_up(one.name, failed)
        log.info(
            "allocation %s of %s has ended%s", one.id or one.name, one.provider, f": {why}" if why else ""
        )
        if failed and not one.used and one.provider in self._commit_loop.view.providers:
            cause = f"allocation {one.id} ended before it ran anything: {why}"
            await self._apply(ProviderFailed(one.provider, cause))

    async def _carry_out_plan(self) -> bool:
        """Carries out the scheduler's plan. Returns True if there may be more to do at once.

        The plan is usually empty, so it is checked first without a commit.
        """
        for name, one in self._allocations.items():
            present = name in self._commit_loop.view.workers or name in self._process.token_cache.workers
            if one.returning and present and name not in self._removals:
                self._removals[name] = background.start(
                    "giving a worker back", self._remove_when_drained(name)
                )
        if not any(self._decide()):
            return False
        if to_request := await self._commit_with_tokens(self._store_plan):
            await self._request(*to_request)
        return True

    def _decide(self) -> tuple[list[Allocation], list[tuple[Provider, Portion]]]:
        view, now = self._commit_loop.view, clock.now()
        changes, wanted = view.plan_allocations(self._review, now)
        expected = self._commit_loop.gateway.sessions.settling(clock.steady()) and any(
            not (worker.online or worker.lost) for worker in view.workers.values()
        )
        if changes or expected or self._listing_error is not None:
            return changes, []
        return [], [pair for pair in wanted if pair[0].type == self._type]

    def _store_plan(self) -> tuple[Allocation, bytes] | None:
        """Stores the planned changes, and returns the next allocation to request, with its worker's secret.

        Deciding and draining are one step, so no task can be placed on a worker between the two.
        """
        commit_loop, (changes, wanted) = self._commit_loop, self._decide()
        for one in changes:
            commit_loop.apply(Allocated(one.name, one))
        if not wanted:
            return None
        provider, portion = wanted[0]
        name = f"{provider.name}-{secrets.token_hex(4)}"
        token, secret = token_cache.mint(Role.WORKER, self._process.owner, name)
        commit_loop.store.access.add_token(token)
        self._process.token_cache.add(token)
        commit_loop.apply(
            Allocated(
                name, allocation := Allocation(name, provider.name, self._type, portion, commit_loop.now)
            )
        )
        return allocation, secret

    async def _request(self, allocation: Allocation, secret: bytes) -> None:
        process, name, portion = self._process, allocation.name, allocation.portion
        provider, recipe = (
            self._commit_loop.view.providers[allocation.provider],
            process.settings.recipes[allocation.provider],
        )
        setup = replace(recipe.setup, name=name, owner=process.owner, token=process.token(secret))
        variables = {
            AllocationSettings.VARIABLE: json.encode(
                AllocationSettings(setup, recipe.give_up_after_ms)
            ).decode()
        }
        mem_bytes, self._active_at = portion.mem_bytes + OWN_MEM_BYTES, clock.steady()
        request = AllocationRequest(
            name, portion.cpus, mem_bytes, portion.gpus, provider.time_ms, recipe, variables
        )
        try:
            given: str | None = await self._driver.ask(request)
            log.info("asked %s for allocation %s", provider.name, given)
        except DibsError as error:
            given = None  # If it was granted after all, a later poll finds it unknown and releases it.
            log.warning("%s: %s", provider.name, error)
            await self._apply(ProviderFailed(provider.name, error.message))

        def step() -> None:
            if given is None:
                self._dismiss(name)
            self._commit_loop.apply(
                Allocated(name, replace(self._allocations[name], id=given) if given else None)
            )

        await self._commit_with_tokens(step)

    async def _remove_when_drained(self, name: str) -> None:
        """Removes a drained worker once its tasks have ended and their logs have been copied here."""
        try:
            while (worker := self._commit_loop.view.workers.get(name)) and not worker.lost:
                with suppress(DibsError):
                    if not self._commit_loop.view.is_busy(name) and await final_copy.logs(
                        self._process.home, self._leader, name
                    ):
                        break
                await asyncio.sleep(min(SECOND, self._poll_ms) / SECOND)
            with suppress(DibsError):
                await self._commit_with_tokens(partial(self._dismiss, name))
                self._poll_at = clock.steady()
        finally:
            del self._removals[name]
