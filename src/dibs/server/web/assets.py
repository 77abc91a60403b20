"""Serves the static files of the web pages. They contain no data of the site, so they need no token."""

from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from dibs.model.errors import NotFoundError
from dibs.server.api import browser_sessions

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def covers(path: str) -> bool:
    return path == "/" or path.startswith("/ui/")


@cache
def _files() -> dict[str, tuple[dict[str, str], bytes]]:
    """Loads every file of the pages. A request's path is only used as a key here, never as a file path."""
    folder, files = Path(__file__).with_name("pages"), {}
    for file in (file for file in folder.rglob("*") if file.suffix in _TYPES):
        body = file.read_bytes()
        headers = {
            "content-type": f"{_TYPES[file.suffix]}; charset=utf-8",
            "cache-control": "no-cache",
            "etag": f'"{sha256(body).hexdigest()[:16]}"',
        }
        files["/" if file.name == "index.html" else f"/ui/{file.relative_to(folder)}"] = headers, body
    return files


async def serve(scope: Any, visit: browser_sessions.Visit, send: Any) -> None:
    if scope["method"] not in ("GET", "HEAD") or scope["path"] not in _files():
        raise NotFoundError("there is no such page")
    headers, body = _files()[scope["path"]]
    unchanged = visit.headers.get("if-none-match") == headers["etag"]
    await browser_sessions.answer(send, 304 if unchanged else 200, headers, b"" if unchanged else body)
