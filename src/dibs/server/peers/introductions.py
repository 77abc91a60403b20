"""Tells peers of the sites that this one is willing to introduce, and gathers what the peers tell it.

An introduction is only text. It has no address and no token, so it lets nobody connect or borrow.
"""

import asyncio
from collections.abc import Iterable

from msgspec import ValidationError, convert

from dibs.model import limits
from dibs.model.errors import DibsError
from dibs.model.protocol.peer_messages import Introduction, Ping, Pong
from dibs.model.text.escaping import printable
from dibs.server.peers.outbound.directory import Contact
from dibs.server.peers.schemas import Gathered, IntroducedSite
from dibs.server.process.state import LeaderServices, RequestContext

_ANSWER_S = 4.0
"""How long an introducer gets, which is time for it to ask its own peers."""


async def willing_peers(leader: LeaderServices) -> list[Introduction]:
    """Introduces the peers that the settings name. Each is asked afresh whether it is willing."""

    async def ask(contact: Contact) -> Introduction | None:
        try:
            pong = await contact.connection.ask(Ping(), Pong)
            told = {"site": pong.site, "fingerprint": contact.fingerprint, "contact": pong.contact}
            return convert(told, Introduction)  # A peer that is unwilling gives no contact.
        except (DibsError, ValidationError):
            return None

    contacts = filter(None, map(leader.peers.contacts.get, leader.commit_loop.settings.introduce))
    return [one for one in await asyncio.gather(*map(ask, contacts)) if one]


async def gather(context: RequestContext) -> Gathered[IntroducedSite]:
    contacts, failed = dict(sorted(context.leader.peers.contacts.items())), {}

    async def ask(name: str) -> Iterable[Introduction]:
        try:
            pong = await contacts[name].connection.ask(Ping(introduce=True), Pong, _ANSWER_S)
        except DibsError as error:
            failed[name] = error.message
            return ()
        if pong.introductions is None:
            failed[name] = f"{name} runs dibs 0.1.0, which introduces no sites"
        return dict.fromkeys((pong.introductions or [])[: limits.INTRODUCTIONS])

    # Peers that disagree about a site give it one entry each, so none can rewrite what another has said.
    introducers: dict[Introduction, list[str]] = {}
    for name, told in zip(contacts, await asyncio.gather(*map(ask, contacts)), strict=True):
        for one in told:
            introducers.setdefault(one, []).append(name)
    known = {contact.fingerprint: name for name, contact in contacts.items()}
    sites = [
        IntroducedSite(
            printable(one.site),
            printable(one.contact[: limits.NAME_CHARS]),
            one.fingerprint,
            names,
            known.get(one.fingerprint),
        )
        for one, names in introducers.items()
        if one.fingerprint != context.process.fingerprint.hex()
    ]
    return Gathered(sorted(sites, key=lambda site: site.name), bool(failed), failed)
