"""Serves the static files of the web pages. They contain no data of the site, so they need no token."""

import re
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from dibs.model.errors import NotFoundError
from dibs.server.api import browser_sessions

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_KEEP = "max-age=31536000, immutable"
_STYLE_LINK = re.compile(rb'<link rel="stylesheet" href="/ui/(.+?)">')


def covers(path: str) -> bool:
    return path == "/" or path.startswith("/ui/")


@cache
def _files() -> dict[str, tuple[dict[str, str], bytes]]:
    """Loads every file of the pages. A request's path is only used as a key here, never as a file path.

    The index names the other files by a hash of them all, so a browser keeps those and need not ask again.
    """
    folder, files = Path(__file__).with_name("pages"), {}
    bodies = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.suffix in _TYPES}
    _join_styles(folder, bodies)
    version = sha256(b"".join(bodies.values())).hexdigest()[:16]
    for file, body in bodies.items():
        headers = {"content-type": f"{_TYPES[file.suffix]}; charset=utf-8", "etag": f'"{version}"'}
        checked, name = headers | {"cache-control": "no-cache"}, file.relative_to(folder)
        if file.name == "index.html":
            files["/"] = checked, body.replace(b'"/ui/', f'"/ui/{version}/'.encode())
        else:
            files[f"/ui/{name}"] = checked, body
            files[f"/ui/{version}/{name}"] = headers | {"cache-control": _KEEP}, body
    return files


def _join_styles(folder: Path, bodies: dict[Path, bytes]) -> None:
    """Has the index link to one style sheet in place of its many, each of which delays the first draw."""
    index = bodies[folder / "index.html"]
    sheets = [bodies[folder / name.decode()] for name in _STYLE_LINK.findall(index)]
    bodies[folder / "all.css"] = b"\n".join(sheets)
    link = b'<link rel="stylesheet" href="/ui/all.css"></head>'
    bodies[folder / "index.html"] = _STYLE_LINK.sub(b"", index).replace(b"</head>", link)


async def serve(scope: Any, visit: browser_sessions.Visit, send: Any) -> None:
    if scope["method"] not in ("GET", "HEAD") or scope["path"] not in _files():
        raise NotFoundError("there is no such page")
    headers, body = _files()[scope["path"]]
    unchanged = visit.headers.get("if-none-match") == headers["etag"]
    await browser_sessions.answer(send, 304 if unchanged else 200, headers, b"" if unchanged else body)
