import pytest

from tests.support.terminal import Terminal


@pytest.fixture
def terminal(site):
    opened = Terminal(site)
    yield opened
    opened.close()
