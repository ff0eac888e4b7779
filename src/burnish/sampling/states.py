"""When the states of recurrent layers are kept, forked and dropped."""

from collections.abc import Container, Hashable

from burnish.model.recurrent.recurrence import Recurrence

SCRATCH = 0  # the slot of rows that only fill up a step


class StateCache:
    """Slots of the model's state pool: one for each running request, and the rest for places in the prefix cache.

    A state cannot be cut back, so a prefix is known only up to the last token after which one was kept.
    """

    def __init__(self, recurrence: Recurrence, limit: int) -> None:
        self._recurrence, self.limit = recurrence, limit
        self.clear()

    def clear(self, *, keep_pool: bool = False) -> None:
        if not keep_pool:
            self.pool, self.capacity = self._recurrence.states(1), 1
        self.kept: dict[Hashable, int] = {}  # by the node after which it holds, the least recently used first
        self._free: list[int] = []
        self._handed_out = 1

    def allocate(self, needed: Container[Hashable]) -> int:
        """At the limit it takes the oldest kept state that is not `needed`. `grow` must come before its use."""
        if not self._free and self._handed_out > self.limit:
            self.drop(next((node for node in self.kept if node not in needed), None))
        if self._free:
            return self._free.pop()
        self._handed_out += 1
        return self._handed_out - 1

    def grow(self) -> None:
        if self._handed_out > self.capacity:
            self.capacity = max(self._handed_out, min(self.limit + 1, self._handed_out * 3 // 2))
            self.pool.grow(self.capacity)

    def use(self, node: Hashable) -> int:
        slot = self.kept[node] = self.kept.pop(node)
        return slot

    def keep(self, node: Hashable, slot: int) -> None:
        self.drop(node)
        self.kept[node] = slot

    def drop(self, node: Hashable) -> None:
        if node in self.kept:
            self.free(self.kept.pop(node))

    def free(self, slot: int) -> None:
        self._free.append(slot)
