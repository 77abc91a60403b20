import pytest


@pytest.fixture(autouse=True)
def no_error_in_a_commit(caplog):
    yield
    assert not [record.exc_info for record in caplog.get_records("call") if record.exc_info]
