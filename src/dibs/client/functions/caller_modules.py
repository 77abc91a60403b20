"""Follows what the calling program can import and has reloaded, so that its calls run the same code."""

import os
import sys
from contextlib import suppress
from itertools import repeat
from operator import is_
from typing import Any


class ImportPath:
    """Lists the folders that a call needs on `sys.path`, besides those of its Python installation.

    The list keeps every such folder that has been on this program's `sys.path` since the executor was made.
    """

    def __init__(self) -> None:
        self._seen: list[str] = []
        self._folders: list[str] = []
        self()

    def __call__(self) -> list[str]:
        if (path := list(sys.path)) != self._seen:
            python = tuple(f"{os.path.abspath(prefix)}/lib" for prefix in (sys.prefix, sys.base_prefix))
            folders = (os.path.abspath(folder) for folder in path if isinstance(folder, str))
            own = [folder for folder in folders if not folder.startswith(python) and folder.isprintable()]
            self._seen, self._folders = path, list(dict.fromkeys(own + self._folders))
        return self._folders


class ReloadCounter:
    """Counts the times at which modules were found to have been imported anew, as by `importlib.reload`.

    Such a module has a new `__spec__`. The check runs once for each batch, so its usual case is kept in C.
    """

    def __init__(self) -> None:
        self._count = 0
        self._modules: list[object] = []
        self._namespaces: list[dict[str, Any]] = []
        self._specs: list[object] = []
        self._by_name: dict[str, object] = {}
        self()

    def __call__(self) -> int:
        modules = sys.modules.copy()
        specs = map(dict.get, self._namespaces, repeat("__spec__"))
        if list(modules.values()) != self._modules or not all(map(is_, specs, self._specs)):
            namespaces = {}
            for name, module in modules.items():
                with suppress(AttributeError):  # Not `vars`, which would make a lazy module load.
                    namespaces[name] = object.__getattribute__(module, "__dict__")
            namespaces = {name: one for name, one in namespaces.items() if isinstance(one, dict)}
            found = {name: one.get("__spec__") for name, one in namespaces.items()}
            self._count += any((self._by_name.get(name) or spec) is not spec for name, spec in found.items())
            self._modules, self._namespaces = list(modules.values()), list(namespaces.values())
            self._specs, self._by_name = list(found.values()), self._by_name | found
        return self._count
