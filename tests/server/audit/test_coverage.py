"""Checks that every route which changes something writes to the audit log."""

import ast
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

import dibs.server
from dibs.server.api import app
from dibs.server.peers.outbound.registry import Peers

ONLY_READS = "it changes nothing, and is a POST only because it has a body"
EXEMPT = {
    "/v1/workflows/preview": ONLY_READS,
    "/v1/jobs/watch": ONLY_READS,
    "/v1/jobs/select": ONLY_READS,
    "/v1/jobs/describe": ONLY_READS,
    "/v1/jobs/tasks": ONLY_READS,
    "/v1/jobs/output": ONLY_READS,
    "/v1/calls/watch": ONLY_READS,
    "/v1/offers": ONLY_READS,
    "/v1/sites/offers": ONLY_READS,
    "/v1/bookings/check": ONLY_READS,
    "/v1/bookings/{id}/check": ONLY_READS,
    "/v1/bookings/watch": ONLY_READS,
    "/v1/jobs/keepalive": "a client sends it every few seconds",
    "/v1/leases/{id}/renew": "a client sends it every few seconds",
    "/v1/notices/take": "it only clears the caller's own notices",
    "/v1/notify/test": "it only sends the caller a message",
    "/v1/files/missing": "files belong to a job, whose submission is recorded",
    "/v1/files/download": "it only reads",
    "/v1/files/small": "files belong to a job, whose submission is recorded",
    "/v1/files/{digest}": "files belong to a job, whose submission is recorded",
}
FOLDER = Path(dibs.server.__file__).parent
# The commit loop logs what the scheduler does by itself, which says nothing of a route's caller.
PLUMBING = "dibs.server.engine"


@cache
def parsed(module):
    """Returns a server module's functions and methods by name, and the modules that it imports from."""
    functions, imported = defaultdict(list), set()
    path = FOLDER.parents[1] / f"{module.replace('.', '/')}.py"
    tree = ast.parse(path.read_text() if path.exists() else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    functions[member.name].append(member)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("dibs.server"):
            imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return functions, {name for name in imported if not name.startswith(PLUMBING)}


def callees(module, function):
    """Yields the functions that `function` names, in its own module or in one that the module imports."""
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            name, modules = node.id, {module, *parsed(module)[1]}
        elif not isinstance(node, ast.Attribute):
            continue
        elif (receiver := ast.unparse(node.value)) == "self":
            name, modules = node.attr, {module}
        elif receiver == "context.leader.peers":
            name, modules = node.attr, {Peers.__module__}
        else:
            name, modules = node.attr, parsed(module)[1]
        for other in modules:
            # A name that is only a variable must not be taken for a route's handler.
            yield from ((other, one) for one in parsed(other)[0].get(name, ()) if not one.decorator_list)


def reaches_the_log(handler):
    module = handler.fn.__module__
    left = [(module, one) for one in parsed(module)[0][handler.fn.__name__]]
    seen = set(left)
    while left:
        module, function = left.pop()
        if any(isinstance(node, ast.Attribute) and node.attr == "audit" for node in ast.walk(function)):
            return True
        left += (new := set(callees(module, function)) - seen)
        seen |= new
    return False


@pytest.fixture(scope="module")
def changing():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        routes = app.create(None)._app.routes
    return [
        (route.path_format, handler)
        for route in routes
        for handler in route.route_handlers
        if handler.http_methods & {"POST", "PUT", "PATCH", "DELETE"}
    ]


def test_every_changing_route_is_recorded_or_exempt(changing):
    assert len(changing) > 35
    assert [path for path, handler in changing if path not in EXEMPT and not reaches_the_log(handler)] == []


def test_no_exempt_route_is_recorded_or_gone(changing):
    """This also shows that the search by name does not find the log from everywhere."""
    assert set(EXEMPT) - {path for path, handler in changing if not reaches_the_log(handler)} == set()
