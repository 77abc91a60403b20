import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest


class Receiver(ThreadingHTTPServer):
    """An HTTP server on loopback. It gives each of `statuses` once, and then `status`. None is no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.requests, self.statuses, self.status, self.location = [], [], 200, None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status = server.statuses.pop(0) if server.statuses else server.status
        server.requests.append(
            SimpleNamespace(path=self.path, headers=self.headers, body=body, status=status)
        )
        if status is None:
            server.closing.wait()
            return
        self.send_response(status)
        self.send_header("content-length", "0")
        if server.location:
            self.send_header("location", server.location)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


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
