import pytest

from tests.support.fake_site import FakeSite


@pytest.fixture
def site():
    return FakeSite()
