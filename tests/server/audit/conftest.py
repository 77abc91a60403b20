import pytest

from tests.support.live_site import LiveSite


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A site with the members ada and bob, and the admin boss, who all use tokens."""
    folder = tmp_path_factory.mktemp("lab")
    site = LiveSite(folder / "home")
    try:
        site.start("--cpu", "2", "--listen", "127.0.0.1:0")
        with site.http() as http:
            for user, role in (("ada", "user"), ("bob", "user"), ("boss", "admin")):
                token = http.post("/v1/tokens", json={"role": role, "user": user}).json()["token"]
                setattr(site, user, LiveSite(folder / user, DIBS_TOKEN=token))
        yield site
    finally:
        for user in ("ada", "bob", "boss"):
            if member := getattr(site, user, None):
                member.close()
        site.close()
