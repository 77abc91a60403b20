"""The files through which the PMI servers of a step's nodes talk to each other, and to `srun`.

| File | Written by | Content |
|---|---|---|
| `pmi` | `srun` | the world's name, and then a line for each node: its number in the job, and its ranks |
| `barrier.ROUND.NODE` | a node whose ranks are all in that barrier | what they have published, as JSON |
| `left.NODE` | a node on which a task has ended | the rank of that task |
| `failed` | whoever ends the step | the step's exit status, or nothing |
"""

import json
import os
from collections.abc import Mapping

from dibs.integrations.sbatch.pmi.server import never_arrives


class StepFolder:
    def __init__(self, path: str, node: str) -> None:
        self._path, self._node, self._round = path, node, 0
        self.step = os.path.basename(path)
        with open(f"{path}/pmi") as file:
            self.name, *lines = file.read().splitlines()
        ranks = {one: list(map(int, listed.split(","))) for one, listed in map(str.split, lines)}
        places = {rank: place for place, listed in enumerate(ranks.values()) for rank in listed}
        self.nodes = [places[rank] for rank in sorted(places)]
        self.ranks = ranks.pop(node)
        self._others = list(ranks)
        self._arrived: dict[str, dict[str, str]] | None = None
        self._has_left = False

    def exchange(self, published: Mapping[str, str]) -> dict[str, str] | None:
        """Enters the barrier. Returns what the other nodes have published, or None while some are missing."""
        if not self._others:
            return {}
        if self._arrived is None:
            self._write(f"barrier.{self._round}.{self._node}", json.dumps(published))
            self._arrived = {}
        for node in self._others:
            if node not in self._arrived:
                # This comes first, because a rank may leave as soon as the barrier is complete.
                left = self._read(f"left.{node}")
                if text := self._read(f"barrier.{self._round}.{node}"):
                    self._arrived[node] = json.loads(text)
                elif left:
                    raise never_arrives(left)
                else:
                    return None
        arrived, self._arrived, self._round = self._arrived, None, self._round + 1
        return {key: value for values in arrived.values() for key, value in values.items()}

    def note_left(self, rank: int) -> None:
        if self._others and not self._has_left:
            self._has_left = True
            self._write(f"left.{self._node}", str(rank))

    def has_failed(self) -> bool:
        return self._read("failed") is not None

    def note_failure(self, status: int | None) -> None:
        self._write("failed", f"{status}\n" if status else "")

    def _read(self, name: str) -> str | None:
        # Opening the folder makes an NFS client drop its cached list of the files that are missing.
        os.close(os.open(self._path, os.O_RDONLY))
        try:
            with open(f"{self._path}/{name}") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def _write(self, name: str, text: str) -> None:
        with open(partial := f"{self._path}/partial.{self._node}", "w") as file:
            file.write(text)
        os.replace(partial, f"{self._path}/{name}")
