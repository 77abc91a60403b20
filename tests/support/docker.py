"""A stand-in for Docker's engine, for the real client to talk to. It notes requests, and runs nothing."""

import json
import os
import struct
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, urlsplit


class Engine(ThreadingUnixStreamServer):
    """A container prints `out` and `err`, and exits with 3. With the command `wait` it waits for TERM."""

    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), Handler)
        os.chmod(path, 0o666)
        self.env = {"DOCKER_HOST": f"unix://{path}"}
        self.info = {"CpuCfsQuota": True, "MemoryLimit": True, "SecurityOptions": []}
        self.pid = 0
        """The process that stands in for the container's first."""
        self.created, self.signals, self.removed = [], [], []
        self.started, self.ended = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.started.set()
        self.ended.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def _answer(self, status, body=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("api-version", "1.41")
        self.end_headers()
        if body is not None and self.command != "HEAD":
            self.wfile.write(json.dumps(body).encode())

    def _serve(self):
        engine, url = self.server, urlsplit(self.path)
        body, last = self.rfile.read(int(self.headers.get("content-length", 0))), url.path.rpartition("/")[2]
        if self.command == "DELETE":
            engine.removed.append(last)
            self._answer(204)
        elif last == "create":
            engine.created.append(json.loads(body) | {"name": parse_qs(url.query)["name"][0]})
            engine.started, engine.ended = threading.Event(), threading.Event()
            self._answer(201, {"Id": "c" * 64})
        elif last == "start":
            engine.started.set()
            if engine.created[-1]["Cmd"] != ["wait"]:
                engine.ended.set()
            self._answer(204)
        elif last == "kill":
            engine.signals.append(parse_qs(url.query)["signal"][0])
            if engine.signals[-1] == "TERM":
                engine.ended.set()
            self._answer(204)
        elif last == "attach":
            self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
            engine.started.wait()
            for stream, data in ((1, b"out\n"), (2, b"err\n")):
                self.wfile.write(struct.pack(">BxxxI", stream, len(data)) + data)
            engine.ended.wait()
        elif last == "json" and "/containers/" in url.path:
            self._answer(200, {"Id": "c" * 64, "State": {"Pid": engine.pid, "OOMKilled": False}})
        elif last == "wait":
            self._answer(200)
            engine.ended.wait()
            self.wfile.write(b'{"StatusCode": 3}')
        else:
            self._answer(200, engine.info if last == "info" else {"Id": "sha256:1", "ApiVersion": "1.41"})

    do_GET = do_HEAD = do_POST = do_DELETE = _serve

    def log_message(self, *arguments):
        pass
