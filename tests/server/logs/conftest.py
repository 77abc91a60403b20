import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def open_folder():
    """A folder that every account may use, unlike a test's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)
