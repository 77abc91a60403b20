"""Borrows and gives back the workers that `SchedulerView.plan_allocations` calls for.

An allocation is in the record before it is asked for, and its provider lists it under its name. Whatever is
listed and not in the record is given back, so no crash can leak one. Asking and listing take turns.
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
_VIGIL_MS = 10 * MINUTE
"""How long a provider is still polled after the last allocation, in case a request is answered late."""


async def borrow(process: ServerProcess, leader: LeaderServices) -> None:
    """Runs until cancelled."""
    view = leader.commit_loop.view
    types = {one.type for one in view.providers.values()} | {a.type for a in view.allocations.values()}
    await asyncio.gather(*(_Autoscaler(process, leader, one).run() for one in types))


class _Autoscaler:
    """For all the providers of one type."""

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
        self._blind: str | None = ""
        """Why the last listing failed. Nothing is asked for until one succeeds."""
        self._online: set[str] = set()
        self._leaving: dict[str, asyncio.Task[None]] = {}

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
                    again = await self._act()
                except DibsError as error:
                    log.warning("borrowing: %s", error)
                except Exception:
                    log.exception("borrowing failed")
                await asyncio.sleep(0 if again else min(SECOND, self._poll_ms) / SECOND)
        finally:
            for task in self._leaving.values():
                task.cancel()

    async def _change(self, step: Callable[[], T]) -> T:
        return await token_routes.change_tokens(self._context, step)

    async def _apply(self, event: Event) -> None:
        await self._commit_loop.transact(partial(self._commit_loop.apply, event))

    def _poll_due(self) -> bool:
        """A worker that has come waits to hear of its end, and one that has gone may have met it."""
        now, allocations, before = clock.steady(), self._allocations, self._online
        self._online = allocations.keys() & self._commit_loop.gateway.sessions.open.keys()
        if allocations or self._blind is not None:
            self._active_at = now
        return self._online != before or self._poll_at <= now < self._active_at + _VIGIL_MS

    async def _poll(self) -> None:
        asked_at = clock.now()
        try:
            listing = await self._driver.mine()
        except DibsError as error:
            self._blind = error.message
            for provider in self._providers:
                await self._apply(ProviderFailed(provider.name, error.message))
            raise
        finally:
            self._poll_at = clock.steady() + self._poll_ms
        if self._blind:
            await self._apply(ProviderRecovered(self._blind))
        self._blind = None
        # The commit also proves that this server still led after the listing, so no stray is a successor's.
        ended, unwanted = await self._change(partial(self._hear, listing, asked_at))
        for one in ended:
            await self._mourn(one)
        if unwanted:
            await self._driver.give_back(unwanted)

    def _hear(self, listing: list[Listed], asked_at: int) -> tuple[list[Allocation], list[str]]:
        """The allocations that have ended, and the ids of those that are to."""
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
        """For use inside a step."""
        if name in self._commit_loop.view.workers:
            self._commit_loop.apply(Remove(name))
        self._commit_loop.gateway.dismiss(name)
        if token := self._process.token_cache.workers.get(name):
            token_routes.revoke(self._context, [token])

    async def _mourn(self, one: Allocation) -> None:
        failed = one.id is not None and not one.returning
        why = await self._driver.clean_up(one.name, failed)
        log.info(
            "allocation %s of %s has ended%s", one.id or one.name, one.provider, f": {why}" if why else ""
        )
        if failed and not one.used and one.provider in self._commit_loop.view.providers:
            cause = f"allocation {one.id} ended before it ran anything: {why}"
            await self._apply(ProviderFailed(one.provider, cause))

    async def _act(self) -> bool:
        """True if there may be more to do at once. Most looks find nothing, and need no commit."""
        for name, one in self._allocations.items():
            present = name in self._commit_loop.view.workers or name in self._process.token_cache.workers
            if one.returning and present and name not in self._leaving:
                self._leaving[name] = background.start("giving a worker back", self._see_off(name))
        if not any(self._decide()):
            return False
        if asking := await self._change(self._record):
            await self._ask(*asking)
        return True

    def _decide(self) -> tuple[list[Allocation], list[tuple[Provider, Portion]]]:
        view, now = self._commit_loop.view, clock.now()
        changes, wanted = view.plan_allocations(self._review, now)
        expected = self._commit_loop.gateway.sessions.settling(clock.steady()) and any(
            not (worker.online or worker.lost) for worker in view.workers.values()
        )
        if changes or expected or self._blind is not None:
            return changes, []
        return [], [pair for pair in wanted if pair[0].type == self._type]

    def _record(self) -> tuple[Allocation, bytes] | None:
        """Deciding and draining are one step, so no task can be placed between them."""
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

    async def _ask(self, allocation: Allocation, secret: bytes) -> None:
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
            given = None  # If it was granted after all, it will be listed as a stray.
            log.warning("%s: %s", provider.name, error)
            await self._apply(ProviderFailed(provider.name, error.message))

        def step() -> None:
            if given is None:
                self._dismiss(name)
            self._commit_loop.apply(
                Allocated(name, replace(self._allocations[name], id=given) if given else None)
            )

        await self._change(step)

    async def _see_off(self, name: str) -> None:
        """Its worker is drained. It goes once its work has ended and the output is here."""
        try:
            while (worker := self._commit_loop.view.workers.get(name)) and not worker.lost:
                with suppress(DibsError):
                    if not self._commit_loop.view.is_busy(name) and await final_copy.logs(
                        self._process.home, self._leader, name
                    ):
                        break
                await asyncio.sleep(min(SECOND, self._poll_ms) / SECOND)
            with suppress(DibsError):
                await self._change(partial(self._dismiss, name))
                self._poll_at = clock.steady()
        finally:
            del self._leaving[name]
