"""The tables of peers, and of the bookings that are shared with them."""

from msgspec import json

from dibs.model.multi_site import MultiSiteBooking, Peer, PeerBooking
from dibs.store.db.database import Database, upsert

_PUT_MULTI_SITE_BOOKING = upsert("joints", "id, closed_at, joint", 1)
_PUT_PEER_BOOKING = upsert("loans", "token, ref, kept_until, loan", 2)


class PeerTable:
    """The queries on peers, multi-site bookings (`joints`), peer bookings (`loans`) and peers' jobs."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def peers(self) -> list[Peer]:
        return [
            json.decode(row[0], type=Peer) for row in self._execute("SELECT peer FROM peers ORDER BY name")
        ]

    def put_peer(self, peer: Peer) -> None:
        self._execute(upsert("peers", "name, peer", 1), (peer.name, json.encode(peer)))

    def delete_peer(self, name: str) -> None:
        self._execute("DELETE FROM peers WHERE name = ?", (name,))

    def multi_site_booking(self, booking_id: str) -> MultiSiteBooking | None:
        row = self._execute("SELECT joint FROM joints WHERE id = ?", (booking_id,)).fetchone()
        return json.decode(row[0], type=MultiSiteBooking) if row else None

    def live_multi_site_bookings(self) -> list[MultiSiteBooking]:
        found = self._execute("SELECT joint FROM joints WHERE closed_at IS NULL ORDER BY id")
        return [json.decode(row[0], type=MultiSiteBooking) for row in found]

    def put_multi_site_booking(self, booking: MultiSiteBooking, now: int) -> None:
        self._execute(
            _PUT_MULTI_SITE_BOOKING, (booking.id, now if booking.closed else None, json.encode(booking))
        )

    def prune_multi_site_bookings(self, closed_by: int) -> None:
        self._execute("DELETE FROM joints WHERE closed_at <= ?", (closed_by,))

    def peer_booking(self, token: str, ref: str) -> PeerBooking | None:
        row = self._execute("SELECT loan FROM loans WHERE token = ? AND ref = ?", (token, ref)).fetchone()
        return json.decode(row[0], type=PeerBooking) if row else None

    def peer_bookings(self, token: str) -> list[PeerBooking]:
        found = self._execute("SELECT loan FROM loans WHERE token = ? ORDER BY ref", (token,))
        return [json.decode(row[0], type=PeerBooking) for row in found]

    def count_peer_bookings(self, token: str) -> int:
        return int(self._execute("SELECT count(*) FROM loans WHERE token = ?", (token,)).fetchone()[0])

    def put_peer_booking(self, booking: PeerBooking, kept_until: int) -> None:
        self._execute(_PUT_PEER_BOOKING, (booking.token, booking.ref, kept_until, json.encode(booking)))

    def prune_peer_bookings(self, now: int) -> None:
        expired = "SELECT token, ref FROM loans WHERE kept_until < ?"
        self._execute(f"DELETE FROM errands WHERE (token, ref) IN ({expired})", (now,))
        self._execute("DELETE FROM loans WHERE kept_until < ?", (now,))

    def remote_attempt_job(self, token: str, ref: str, attempt: str) -> tuple[int | None] | None:
        query = "SELECT job FROM errands WHERE token = ? AND ref = ? AND attempt = ?"
        row = self._execute(query, (token, ref, attempt)).fetchone()
        return (row[0],) if row else None

    def add_remote_attempt_job(self, token: str, ref: str, attempt: str, job: int | None) -> None:
        self._execute("INSERT INTO errands VALUES (?, ?, ?, ?)", (token, ref, attempt, job))
