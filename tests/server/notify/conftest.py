from contextlib import ExitStack, closing

import pytest

from tests.support.receivers import MailServer, Receiver


@pytest.fixture
def mail_server():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(MailServer(**options)))


@pytest.fixture
def hook():
    with closing(Receiver()) as server:
        yield server
