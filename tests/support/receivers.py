"""Servers on loopback that receive what a site sends: webhook calls, traces and mail."""

import socket
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller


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


class MailServer:
    """A real SMTP server. It answers each of `refusals` to one recipient, and then accepts them all."""

    def __init__(self, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.mails, self.envelopes, self.refusals = [], [], []
        self._options, self._controller = options, None
        self.start()

    def start(self):
        self._controller = Controller(self, "127.0.0.1", self.port, ready_timeout=60, **self._options)
        self._controller.start()

    def close(self):
        if self._controller:
            self._controller.stop()
        self._controller = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.refusals:
            return self.refusals.pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        self.mails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"
