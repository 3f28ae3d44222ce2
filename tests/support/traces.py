"""Execution traces as each release of torch lays them out, from a few words for each call."""

import json
from dataclasses import dataclass

_GROUP = "__torch__.torch.classes.c10d.ProcessGroup process_group"
_REDUCE = "__torch__.torch.classes.c10d.ReduceOp reduce_op"
_TYPES = {"float32": ("float", 4), "int64": ("long int", 8), "bfloat16": ("c10::BFloat16", 2)}
_TYPES["float8"] = ("c10::Float8_e4m3fn", 1)
SCHEMAS = ("1.0.1", "1.0.3", "1.1.0", "1.1.1")


@dataclass(frozen=True)
class Made:
    """A call. `count` is one part, `other` is a global rank, and `wait` is None where the call blocks."""

    op: str
    count: int = 8
    group: tuple = ()
    other: int | None = 0
    wait: int | None = None
    dtype: str = "float32"
    tag: int = 0
    splits: tuple = ((), ())
    functional: str = ""
    thread: int = 1


class Twin(tuple):
    """A second group of the same members."""

    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


def write(folder, programs, *, groups=(), schema="1.1.1", nccl=False, listed=None):
    """`programs` holds each rank's calls. The traces list the `listed` groups, or else all."""
    folder.mkdir(exist_ok=True)
    names = {members: str(n) for n, members in enumerate([tuple(range(len(programs))), *groups])}
    for rank, calls in enumerate(programs):
        writer = _Writer(rank, names, schema, nccl)
        if schema >= "1.1.0":
            writer.list_groups([*names][:1] + list(groups if listed is None else listed))
        for index, call in enumerate(calls):
            writer.call(index, call)
        trace = {"schema": schema, "pid": 1, "nodes": writer.nodes[::-1]}  # a node is written when it ends
        (folder / f"rank-{rank}.json").write_text(json.dumps(trace))
    return folder


class _Writer:
    def __init__(self, rank, names, schema, nccl):
        self.rank, self.names, self.schema, self.nccl = rank, names, schema, nccl
        self.nodes, self.numbers, self.waits = [], {}, {}
        self.thread = 1

    def node(self, name, parent, values, types, signature=""):
        node = {"id": 10 * len(self.nodes) + 10, "name": name}
        if self.schema == "1.0.1":
            node.update(parent=parent, tid=self.thread, op_schema=signature, inputs=values, input_types=types)
        else:
            attributes = [{"name": "op_schema", "type": "string", "value": signature}]
            attributes += [{"name": "tid", "type": "uint64", "value": self.thread}]
            node.update(ctrl_deps=parent, inputs={"values": values, "types": types}, attrs=attributes)
        self.nodes.append(node)
        return node["id"]

    def list_groups(self, groups):
        world = len(groups[0])
        entries = [
            {"pg_name": self.names[g], "pg_desc": "undefined", "ranks": g * (len(g) < world), "group_size": len(g)}
            for g in groups
            if self.rank in g
        ]
        self.node("## process_group:init ##", 1, [json.dumps(entries)], ["String"])

    def call(self, index, call):
        members, self.thread = call.group or next(iter(self.names)), call.thread
        size, (spelled, width), storage = len(members), _TYPES[call.dtype], 1000 + index
        other = None if call.other not in members else members.index(call.other)

        def tensor(count):
            return [1, storage, 0, count, width, "cuda:0" if self.nccl else "cpu"]

        part, whole = tensor(call.count), tensor(call.count * size)
        parts = [[part] * size] if call.other == self.rank else []
        given, taken = (tensor(sum(rows) * call.count) if rows else whole for rows in call.splits)
        group, reduce, root = {_GROUP: "<Object>"}, {_REDUCE: "<Object>"}, {"int root_rank": other}
        one, tag = {"Tensor[] tensors": [part]}, {"int tag": call.tag}
        splits = {"int[] output_split_sizes": list(call.splits[1]), "int[] input_split_sizes": list(call.splits[0])}
        name, arguments = {
            "all_reduce": ("allreduce_", one | group | reduce),
            "reduce": ("reduce_", one | group | reduce | root),
            "broadcast": ("broadcast_", one | group | root),
            "all_gather": ("_allgather_base_", {"Tensor output_tensor": whole, "Tensor input_tensor": part} | group),
            "reduce_scatter": ("_reduce_scatter_base_", {"Tensor out": part, "Tensor in": whole} | group | reduce),
            "gather": ("gather_", {"Tensor[][] output_tensors": parts} | one | group | root),
            "scatter": ("scatter_", one | {"Tensor[][] input_tensors": parts} | group | root),
            "all_to_all": ("alltoall_base_", {"Tensor output": taken, "Tensor input": given} | group | splits),
            "barrier": ("barrier", {"Tensor tensor": part} | group),
            "send": ("send", one | group | {"int dst": other} | tag),
            "recv": ("recv_any_source_", one | group | tag)
            if other is None
            else ("recv_", one | group | {"int src": other} | tag),
        }[call.op]
        is_message, parent = call.op in ("send", "recv"), 1
        if self.schema == "1.1.1" and not is_message:
            arguments["bool async_op=True"] = call.wait is not None
        if call.functional:
            signature = "_c10d_functional::all_reduce(Tensor input, str reduce_op, Any group_name) -> Tensor"
            values = [part, call.functional, self.names[members]]
            parent = self.node("_c10d_functional::all_reduce", 1, values, ["Tensor(float)", "", ""], signature)
        signature = f"c10d::{name}({', '.join(arguments)}) -> (Tensor[], __torch__.torch.classes.c10d.Work)"
        types = [f"GenericList[Tensor({spelled})]" if "Tensor" in key else "Object" for key in arguments]
        parent = self.node(f"c10d::{name}", parent, list(arguments.values()), types, signature)
        if self.nccl:
            has_other = call.op in ("reduce", "broadcast", "gather", "scatter", "send", "recv")
            rank = other if has_other else members.index(self.rank)
            input = {"all_to_all": given, "reduce_scatter": whole}.get(call.op, part)
            self.record(parent, index, call, members, rank, input, types[0])
        for wait in self.waits.pop(index, ()):
            self.node("record_param_comms", 1, wait, [""] * len(wait))

    def record(self, parent, index, call, members, rank, input, spelled):
        is_new, is_message = self.schema == "1.1.1", call.op in ("send", "recv")
        number = self.numbers[members, is_new and is_message] = (
            self.numbers.get((members, is_new and is_message), 0) + 1
        )
        number, name = [number, is_message] if is_new else number, [self.names[members], "undefined"]
        stride = members[1] - members[0] if members[1:] else 0
        is_regular = tuple(members) == tuple(members[0] + stride * n for n in range(len(members)))
        layout = [members[0], stride if is_regular else -1, len(members)]
        if self.schema == "1.0.1":
            name, layout = 94_000_000 + 1000 * self.rank + int(name[0]), []
        values = [number, name, rank, call.op.replace("all_red", "allred"), *map(list, call.splits), *layout]
        if call.op == "barrier":
            parent = self.node("record_param_comms", parent, values, [""] * len(values))
            values[3] = "allreduce"
        self.node("record_param_comms", parent, [[input], *values], [spelled] + [""] * len(values))
        if call.wait is not None or is_message or not is_new:
            group = name if is_new else ["", ""] if layout else 0
            wait = [number, group, rank, "wait", [], [], *([-1, -1, 1] if layout else [])]
            self.waits.setdefault(index + (call.wait or 0), []).append(wait)
