from pathlib import Path

import pytest

from tests.support.receivers import Receiver


@pytest.fixture
def receiver():
    yield (server := Receiver())
    server.close()


@pytest.fixture
def bystander():
    """A second server, which nothing should call."""
    yield (server := Receiver())
    server.close()


@pytest.fixture
def patched(tmp_path):
    """Gives the variables under which a Python process first runs some code."""

    def variables(code, module="sitecustomize"):
        (folder := Path(tmp_path, f"patch{len(list(tmp_path.glob('patch*')))}")).mkdir()
        (folder / f"{module}.py").write_text(code)
        return {"PYTHONPATH": str(folder)}

    return variables
