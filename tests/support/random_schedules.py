"""Random valid schedules, their mutations, and an executor that judges a schedule by running it.

A cell is a tuple of actions: none if idle, and two for an overlap. An action is (stage, kind, microbatch).
"""

from collections import defaultdict

COMPUTING = ("F", "B", "I", "W")
KINDS = (*COMPUTING, "SEND_F", "RECV_F", "SEND_B", "RECV_B")


def spelled(rows):
    def spell(cell):
        parts = [f"{stage}{kind}{'' if microbatch is None else microbatch}" for stage, kind, microbatch in cell]
        return f"({';'.join(parts)})OVERLAP_F_B" if len(parts) > 1 else "".join(parts)

    return [[spell(cell) for cell in row] for row in rows]


def placement(random, ranks):
    """Each stage's rank: looped, in a V, or anyhow and unevenly."""
    loop = list(range(ranks))
    uneven = loop + random.choices(loop, k=random.randrange(4))
    random.shuffle(uneven)
    return random.choice([loop, loop * 2, loop + loop[::-1], uneven])


def valid(random, owners, microbatches, comms):
    """The ranks take turns at random, each with an action or two whose inputs are there."""
    last, rows, done = len(owners) - 1, [[] for _ in set(owners)], set()
    needs = {}
    for stage in range(last + 1):
        for n in range(microbatches):
            in_order = [(stage, "F", n - 1)] * (stage == last and n > 0)
            needs[stage, "F", n] = [(stage - 1, "F", n)] * (stage > 0) + in_order
            kind = random.choice("BI")
            needs[stage, kind, n] = [(stage, "F", n)] + [(stage + 1, "gradient", n)] * (stage < last)
            if kind == "I":
                needs[stage, "W", n] = [(stage, "I", n)]
    while needs:
        ready = [action for action, wanted in needs.items() if done.issuperset(wanted)]
        rank = owners[random.choice(ready)[0]]
        own = [action for action in ready if owners[action[0]] == rank]
        cell = random.sample(own, 2 if len(own) > 1 and random.random() < 0.2 else 1)
        rows[rank] += [()] * (random.random() < 0.1) + [tuple(cell)]
        for stage, kind, n in cell:
            del needs[stage, kind, n]
            done |= {(stage, kind, n), (stage, "gradient" if kind in "BI" else kind, n)}
            target, way = (stage + 1, "F") if kind == "F" else (stage - 1, "B")
            if comms and kind != "W" and 0 <= target <= last and owners[target] != rank:
                rows[rank].append(((stage, f"SEND_{way}", n),))
                rows[owners[target]].append(((target, f"RECV_{way}", n),))
    if random.random() < 0.3:
        for stage, rank in enumerate(owners):
            rows[rank].append(((stage, "REDUCE_GRAD", None),))
    return rows


def mutated(random, rows, stages, microbatches):
    rows = [list(row) for row in rows]
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        row = random.choice(rows)
        if not row:
            continue
        at, to = random.randrange(len(row)), random.randrange(len(row))
        how = random.choice(["nudge"] * 4 + ["move"] * 3 + ["swap", "drop", "repeat", "hand over", "rewrite", "fuse"])
        if how in ("nudge", "move"):
            row.insert(max(0, at + random.choice([-2, -1, 1, 2])) if how == "nudge" else to, row.pop(at))
        elif how == "swap":
            row[at], row[to] = row[to], row[at]
        elif how == "drop":
            del row[at]
        elif how == "repeat":
            row.insert(to, row[at])
        elif how == "hand over":
            random.choice(rows).insert(to, row.pop(at))
        elif how == "fuse":
            if all(kind in COMPUTING for cell in row[at : at + 2] for _, kind, _ in cell):
                row[at : at + 2] = [sum(row[at : at + 2], ())]
        elif len(row[at]) == 1 and row[at][0][1] in KINDS:
            action, field = list(row[at][0]), random.randrange(3)
            action[field] = random.choice([range(stages + 1), KINDS, range(microbatches + 1)][field])
            row[at] = (tuple(action),)
    return rows


class Wrong(Exception):
    pass


def require(condition):
    if not condition:
        raise Wrong


class Executor:
    """It passes real values through queues, and knows nothing of how the checker works."""

    def __init__(self, rows, stages, microbatches):
        self.rows, self.stages, self.microbatches = rows, stages, microbatches
        self.comms = any(kind in KINDS[4:] for row in rows for cell in row for _, kind, _ in cell)
        self.owners, self.done, self.losses = {}, set(), []
        self.outputs = set()
        self.sent, self.posted = defaultdict(list), defaultdict(list)

    def outcome(self):
        """valid, wrong or stuck"""
        try:
            for rank, row in enumerate(self.rows):
                require(any(row))
                for stage, _, microbatch in (action for cell in row for action in cell):
                    require(stage < self.stages and (microbatch or 0) < self.microbatches)
                    require(self.owners.setdefault(stage, rank) == rank)
            require(len(self.owners) == self.stages)
            queues = [[(a,) for cell in row for a in cell] if self.comms else [*filter(None, row)] for row in self.rows]
            while ready := [queue for queue in queues if queue and all(map(self.has_input, queue[0]))]:
                for queue in ready:
                    for action in queue.pop(0):
                        self.run(*action)
            if any(queues):
                return "stuck"
            require(all(map(self.is_complete, range(self.stages))))
            require(all(len(self.sent[pair]) == len(self.posted[pair]) for pair in {*self.sent, *self.posted}))
        except Wrong:
            return "wrong"
        return "valid"

    def is_complete(self, stage):
        return all({(stage, "B", n), (stage, "W", n)} & self.done for n in range(self.microbatches))

    def has_input(self, action):
        stage, kind, n = action
        source, way = (stage - 1, "F") if kind == "F" else (stage + 1, "B")
        if kind not in ("F", "B", "I") or source not in self.owners:
            return True
        pair = (self.owners[source], self.owners[stage])
        if pair[0] == pair[1]:
            require((source, way, n) in self.outputs)
        if pair[0] == pair[1] or not self.comms:
            return (source, way, n) in self.outputs
        require((stage, way, n) in self.posted[pair])
        turn = self.posted[pair].index((stage, way, n))
        if turn < len(self.sent[pair]):
            require(self.sent[pair][turn] == (source, way, n))
        return turn < len(self.sent[pair])

    def run(self, stage, kind, n):
        require((stage, kind, n) not in self.done)
        self.done.add((stage, kind, n))
        if kind == "F":
            self.outputs.add((stage, "F", n))
            self.losses += [n] * (stage == self.stages - 1)
        elif kind in ("B", "I"):
            require((stage, "F", n) in self.outputs and (stage, "B", n) not in self.outputs)
            require(stage < self.stages - 1 or self.losses[n : n + 1] == [n])
            self.outputs.add((stage, "B", n))
        elif kind == "W":
            require((stage, "I", n) in self.done)
        elif kind == "REDUCE_GRAD":
            require(self.is_complete(stage))
        else:
            peer = stage + (1 if kind in ("SEND_F", "RECV_B") else -1)
            require(peer in self.owners and self.owners[peer] != self.owners[stage])
            if kind.startswith("SEND"):
                require((stage, kind[-1], n) in self.outputs)
                self.sent[self.owners[stage], self.owners[peer]].append((stage, kind[-1], n))
            else:
                self.posted[self.owners[peer], self.owners[stage]].append((stage, kind[-1], n))
