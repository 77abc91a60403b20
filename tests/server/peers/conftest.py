import pytest

from tests.support.fleet import Fleet


class Sites:
    """a and b are each other's peers, and c is a peer of both. Each has one worker with two CPUs."""

    def __init__(self, folder):
        self.fleet = fleet = Fleet(folder)
        self.flags = {name: ("--name", name, "--cpu", "2", "--label", f"at={name}") for name in "abc"}
        self.flags["c"] += ("--gpu-ids", "0")
        (folder / "c").mkdir(mode=0o700)
        (folder / "c" / "config.toml").write_text("kinds.sesame.max_per_worker = 2")
        self.a, self.b, self.c = (fleet.server(*self.flags[name], name=name, worker=True) for name in "abc")
        self.tokens = {}

    def join(self, coordinator, owner, *flags):
        made = getattr(self, owner).json("token", "create", "--role", "peer", *flags)
        self.tokens[coordinator + owner] = made
        getattr(self, coordinator).dibs("peer", "add", owner, "--join", made["token"])

    def bookings(self, name):
        with getattr(self, name).http() as http:
            return http.get("/v1/bookings").json()

    def leases(self, name):
        with getattr(self, name).http() as http:
            return http.get("/v1/leases").json()

    def take(self, name, **spec):
        with getattr(self, name).http() as http:
            return http.post("/v1/leases", json=spec).json()

    def clear(self):
        for name in "abc":
            with getattr(self, name).http() as http:
                for booking in self.bookings(name):
                    http.post(f"/v1/bookings/{booking['id']}/cancel", json={})
                for lease in http.get("/v1/leases").json():
                    http.post(f"/v1/leases/{lease['id']}/release", json={})


@pytest.fixture(scope="module")
def standing_sites(tmp_path_factory):
    sites = Sites(tmp_path_factory.mktemp("sites"))
    try:
        for pair in ("ab", "ba", "ac", "bc"):
            sites.join(*pair)
        yield sites
    finally:
        sites.fleet.close()


@pytest.fixture
def sites(standing_sites):
    yield standing_sites
    standing_sites.clear()
