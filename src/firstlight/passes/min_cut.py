"""A minimum cut, by Dinic's algorithm."""

from __future__ import annotations

from collections import deque

SOURCE, SINK = 0, 1


class Network:
    def __init__(self, size: int) -> None:
        self._leaving: list[list[int]] = [[] for _ in range(size)]
        # Arcs come in pairs, so that `arc ^ 1` is the way back.
        self._heads: list[int] = []
        self._room: list[int] = []

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self._leaving[tail].append(len(self._heads))
        self._leaving[head].append(len(self._heads) + 1)
        self._heads += (head, tail)
        self._room += (capacity, 0)

    def sink_side(self) -> list[bool]:
        """By vertex, for the minimum cut that is nearest to the sink."""
        while (distances := self._distances_to_sink())[SOURCE] >= 0:
            self._saturate(distances)
        return [distance >= 0 for distance in distances]

    def _distances_to_sink(self) -> list[int]:
        heads, room = self._heads, self._room
        distances = [-1] * len(self._leaving)
        distances[SINK] = 0
        queue = deque([SINK])
        while queue:
            vertex = queue.popleft()
            for arc in self._leaving[vertex]:
                if room[arc ^ 1] and distances[heads[arc]] < 0:
                    distances[heads[arc]] = distances[vertex] + 1
                    if heads[arc] != SOURCE:
                        queue.append(heads[arc])
        return distances

    def _saturate(self, distances: list[int]) -> None:
        """Push flow along ways that lead ever nearer to the sink, until none is left.

        The source may start a way of any length: waiting for the shortest would take one round for
        each link of a long chain.
        """
        heads, room, leaving = self._heads, self._room, self._leaving
        untried = [0] * len(leaving)
        path: list[int] = []
        vertex = SOURCE
        while True:
            if vertex == SINK:
                flow = min(room[arc] for arc in path)
                for arc in path:
                    room[arc] -= flow
                    room[arc ^ 1] += flow
                del path[next(i for i, arc in enumerate(path) if not room[arc]) :]
            elif untried[vertex] < len(leaving[vertex]):
                arc = leaving[vertex][untried[vertex]]
                distance = distances[heads[arc]] if heads[arc] != SOURCE else -1
                if room[arc] and distance >= 0 and (not path or distance == distances[vertex] - 1):
                    path.append(arc)
                else:
                    untried[vertex] += 1
            elif path:
                untried[heads[path.pop() ^ 1]] += 1
            else:
                return
            vertex = heads[path[-1]] if path else SOURCE
