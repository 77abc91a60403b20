"""Lets the functions and classes of a caller's script behave in an interpreter as they do in the script.

They arrive by value, and the functions of each pickle get a private copy of the globals that they use. Two
things that work in the script would then fail. `multiprocessing` pickles a function by its name in
`__main__`, where it is missing. And what an initializer puts in a global would be hidden from the calls.

Like `interpreter_main.py`, this file is sent as text, and imports nothing of dibs.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FILL_MAIN = """
import pickle, sys
sys.path[:] = path
vars(sys.modules["__main__"]).update(pickle.loads(definitions))
"""


class ScriptGlobals:
    """Each method takes *definitions*: the functions and classes that one pickle held by value."""

    def __init__(self) -> None:
        self._initialised: dict[str, dict[str, Any]] = {}
        self._published: dict[str, Any] = {}
        self._reaches_children = False

    def remember(self, definitions: list[Any]) -> None:
        """Keeps the globals of an initializer that has run."""
        for namespace in _namespaces(definitions):
            self._initialised.setdefault(namespace["__name__"], {}).update(
                (name, value)
                for name, value in namespace.items()
                if not (name.startswith("__") or any(value is one for one in definitions))
            )

    def share(self, definitions: list[Any]) -> None:
        """Gives functions that have just been unpickled the globals that the initializer left."""
        for namespace in _namespaces(definitions) if self._initialised else ():
            namespace.update(self._initialised.get(namespace["__name__"], {}))

    def publish(self, definitions: list[Any]) -> None:
        """Puts a call's definitions in `__main__`, in place of those of the call before."""
        if not (definitions or self._published):
            return
        main = vars(sys.modules["__main__"])
        for name in self._published:
            main.pop(name, None)
        self._published = {
            one.__qualname__: one
            for one in definitions
            if one.__module__ == "__main__" and one.__qualname__.isidentifier()
        }
        main.update(self._published)
        if self._published and not self._reaches_children:
            self._reach_children()

    def _reach_children(self) -> None:
        """Has `spawn` and `forkserver` copy the definitions to a child, which cannot run the script."""
        from multiprocessing import spawn

        import cloudpickle

        def get_preparation_data(name: str) -> dict[str, Any]:
            data = original(name)
            with suppress(Exception):  # A child that uses none of the definitions must still start.
                data["dibs"] = _FillsMain(
                    {"path": sys.path, "definitions": cloudpickle.dumps(self._published)}
                )
            return data

        original, spawn.get_preparation_data = spawn.get_preparation_data, get_preparation_data
        self._reaches_children = True


class _FillsMain:
    """Defines the script's functions and classes in the process that unpickles it."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_FILL_MAIN, self._variables)


def _namespaces(definitions: list[Any]) -> list[dict[str, Any]]:
    found = {id(one.__globals__): one.__globals__ for one in definitions if isinstance(one, FunctionType)}
    return [namespace for namespace in found.values() if "__name__" in namespace]
