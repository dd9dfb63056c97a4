"""A minimum cut, by Dinic's algorithm."""

from __future__ import annotations

from collections import deque

SOURCE, SINK = 0, 1


class Network:
    def __init__(self, size: int) -> None:
        self._leaving: list[list[int]] = [[] for _ in range(size)]
        # Arcs come in pairs, so that `arc ^ 1` is the reverse arc.
        self._heads: list[int] = []
        self._residual: list[int] = []

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self._leaving[tail].append(len(self._heads))
        self._leaving[head].append(len(self._heads) + 1)
        self._heads += (head, tail)
        self._residual += (capacity, 0)

    def sink_side(self) -> list[bool]:
        """Tell for each vertex if it is on the sink's side of the minimum cut nearest the sink."""
        while (distances := self._distances_to_sink())[SOURCE] >= 0:
            self._saturate(distances)
        return [distance >= 0 for distance in distances]

    def _distances_to_sink(self) -> list[int]:
        heads, residual = self._heads, self._residual
        distances = [-1] * len(self._leaving)
        distances[SINK] = 0
        queue = deque([SINK])
        while queue:
            vertex = queue.popleft()
            for arc in self._leaving[vertex]:
                if residual[arc ^ 1] and distances[heads[arc]] < 0:
                    distances[heads[arc]] = distances[vertex] + 1
                    if heads[arc] != SOURCE:
                        queue.append(heads[arc])
        return distances

    def _saturate(self, distances: list[int]) -> None:
        """Push flow along paths that lead ever nearer to the sink, until none is left.

        The source may start a path of any length. Taking only the shortest would need one round
        for each link of a long chain.
        """
        heads, residual, leaving = self._heads, self._residual, self._leaving
        untried = [0] * len(leaving)
        path: list[int] = []
        vertex = SOURCE
        while True:
            if vertex == SINK:
                flow = min(residual[arc] for arc in path)
                for arc in path:
                    residual[arc] -= flow
                    residual[arc ^ 1] += flow
                del path[next(i for i, arc in enumerate(path) if not residual[arc]) :]
            elif untried[vertex] < len(leaving[vertex]):
                arc = leaving[vertex][untried[vertex]]
                distance = distances[heads[arc]] if heads[arc] != SOURCE else -1
                is_nearer = not path or distance == distances[vertex] - 1
                if residual[arc] and distance >= 0 and is_nearer:
                    path.append(arc)
                else:
                    untried[vertex] += 1
            elif path:
                untried[heads[path.pop() ^ 1]] += 1
            else:
                return
            vertex = heads[path[-1]] if path else SOURCE
