"""The rules of docs/cache.md, one id at a time, and a check of real caches against them."""

import collections
import dataclasses

import numpy as np

from jsparse.cache import EmbeddingCache


@dataclasses.dataclass
class Line:
    value: np.ndarray
    version: int
    delta: np.ndarray | float = 0.0
    pending: int = 0
    touches: int = 0
    time: int = 0


class Model:
    """One worker. `table` and `versions` map ids to what the store has, and are shared."""

    def __init__(self, table, versions, capacity, policy, pull_bound, push_bound, pin_after):
        self.table, self.versions, self.capacity = table, versions, capacity
        self.policy, self.pin_after = policy, pin_after
        self.pull_bound, self.push_bound = pull_bound, push_bound
        self.lines, self.clock, self.stats = {}, 0, collections.Counter()

    def touch(self, line):
        self.clock += 1
        line.time, line.touches = self.clock, line.touches + 1

    def push(self, id_, line):
        if line.pending:
            self.table[id_] = self.table[id_] + line.delta
            self.versions[id_] += line.pending
            line.version += line.pending
            line.delta, line.pending = 0.0, 0
            self.stats["rows_pushed"] += 1

    def victims(self, batch, free):
        """The rows that may make room, in order."""
        lines = {id_: line for id_, line in self.lines.items() if id_ not in batch}
        if self.policy == "lru":
            return sorted(lines, key=lambda id_: lines[id_].time)
        chosen = []
        for id_ in sorted(lines, key=lambda id_: (lines[id_].touches, lines[id_].time)):
            hits = lines[id_].touches - 1
            if self.policy == "lfu_pin" and hits >= self.pin_after:
                break
            if hits and free + len(chosen) >= max(self.capacity // 8, 1):
                break
            chosen.append(id_)
        return chosen

    def lookup(self, ids):
        batch = collections.Counter(id_ for id_ in ids if id_ != -1)
        seen, missing = {-1: 0 * self.table[0]}, []
        for id_ in sorted(batch):
            if line := self.lines.get(id_):
                if self.versions[id_] - line.version > self.pull_bound:
                    line.value, line.version = self.table[id_] + line.delta, self.versions[id_]
                    self.stats["rows_pulled"] += 1
                self.touch(line)
                seen[id_] = line.value
            else:
                missing.append(id_)
                seen[id_] = self.table[id_]
        self.stats.update(ids_looked_up=batch.total(), hits=len(batch) - len(missing))
        self.stats.update(misses=len(missing), rows_pulled=len(missing))
        free = self.capacity - len(self.lines)
        victims = self.victims(batch, free)
        for id_ in sorted(sorted(missing, key=lambda id_: -batch[id_])[: free + len(victims)]):
            if len(self.lines) == self.capacity:
                victim = victims.pop(0)
                self.push(victim, self.lines.pop(victim))
                self.stats["evictions"] += 1
            self.lines[id_] = Line(self.table[id_], self.versions[id_])
            self.touch(self.lines[id_])
        return np.array([seen[id_] for id_ in ids])

    def update(self, ids, deltas):
        lines = {}
        for id_, delta in zip(ids, deltas, strict=True):
            if id_ != -1:
                line = lines.setdefault(id_, self.lines.get(id_) or Line(0.0, 0))
                line.value, line.delta = line.value + delta, line.delta + delta
                line.pending += 1
                self.stats["ids_updated"] += 1
        for id_, line in sorted(lines.items()):
            self.touch(line)
            if line.pending > self.push_bound or id_ not in self.lines:
                self.push(id_, line)

    def flush(self):
        for id_, line in self.lines.items():
            self.push(id_, line)


def check(test, stores, ids, steps, length=12, *, capacity, **options):
    """Workers on one table make random calls. Deltas are integers, so every sum is exact."""
    options = {"policy": "lru", "pull_bound": 0, "push_bound": 0, "pin_after": 10, **options}
    table = dict(zip(ids.tolist(), stores[0].read(ids), strict=True))
    versions, rng = collections.Counter(), np.random.default_rng(0)
    workers = [
        (EmbeddingCache(store, capacity, **options), Model(table, versions, capacity, **options))
        for store in stores
    ]

    def draw():
        batch = ids[(len(ids) * rng.random(length) ** rng.choice([1, 3])).astype(int)]
        return np.where(rng.random(length) < rng.choice([0.1, 0.8]), -1, batch)

    for step in range(steps + len(workers)):
        cache, model = workers[rng.integers(len(workers))]
        call = rng.choice(["lookup", "update", "push_pull", "flush"], p=[0.4, 0.28, 0.3, 0.02])
        if step >= steps:
            (cache, model), call = workers[step - steps], "flush"
        pulled, pushed = draw(), draw()
        deltas = np.float32(rng.integers(-4, 5, (length, stores[0].shape[1])))
        arguments = {"lookup": [pulled], "update": [pushed, deltas], "flush": []}
        rows = getattr(cache, call)(*arguments.get(call, [pulled, pushed, deltas]))
        if call in ("update", "push_pull"):
            model.update(pushed.tolist(), deltas)
        if call in ("lookup", "push_pull"):
            test.assert_equal(rows, model.lookup(pulled.tolist()))
        if call == "flush":
            model.flush()
        test.assertEqual(+collections.Counter(dataclasses.asdict(cache.stats)), +model.stats, step)
        test.assert_equal(stores[0].read(ids), list(table.values()))
