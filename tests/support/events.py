"""Reads event files as TensorBoard would, without the package's own reader."""

import base64
import collections
import json
import struct
import tempfile
import zlib
from pathlib import Path

from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef
from tensorboardX.record_writer import masked_crc32c

from fairseq_graphlog._reports.events import stored


def read_events(folder):
    events = []
    for file in sorted(Path(folder).rglob("*tfevents*")):
        data, position = file.read_bytes(), 0
        while position < len(data):
            (length,) = struct.unpack_from("<Q", data, position)
            events.append(Event.FromString(data[position + 12 : position + 12 + length]))
            position += length + 16
    return events


def run_graphs(folder):
    """Return the default graphs as they were recorded, without those that were drawn again."""
    return [Drawn(event) for event in read_events(folder) if b"_graphlog_record" in event.graph_def]


def default_graph(folder):
    """Return the graph that TensorBoard opens on. One loader goes by step, the other by time."""
    events = sorted((x for x in read_events(folder) if x.graph_def), key=lambda x: x.wall_time)
    assert max(events, key=lambda event: event.step) is events[-1]
    return Drawn(events[-1])


def only_graph(folder):
    (graph,) = run_graphs(folder)
    return graph


def summaries(folder, plugin):
    """Return {tag: payload} of one TensorBoard plugin."""
    return {
        value.tag: value.tensor.string_val[0]
        for event in read_events(folder)
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == plugin
    }


def drawn(graph):
    """Write a Graph to a real event file, and read that back."""
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            graph.write(writer)
        return only_graph(folder)


def framed(event):
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def holding(packed, version=1):
    """Return the bytes of an event file whose graph has this compressed record."""
    definition = GraphDef()
    attributes = definition.node.add(name="x").attr
    attributes["_graphlog_version"].i = version
    attributes["_graphlog_record"].s = base64.b64encode(packed)
    return framed(Event(graph_def=definition.SerializeToString()))


def within(module, ancestor):
    return module == ancestor or module.startswith(f"{ancestor}.")


class Drawn:
    """A GraphDef, checked for unique names and dangling edges. `nodes` are the model's alone."""

    def __init__(self, event):
        self.step = event.step
        definition = GraphDef.FromString(event.graph_def)
        self.nodes = {node.name: node for node in definition.node}
        assert len(self.nodes) == len(definition.node), "names are not unique"
        if definition.node[-1].name == "_graphlog":
            self.record = self.nodes.pop("_graphlog")
            stored.decode(1, self.record.attr["_graphlog_record"].s)  # no true graph is damaged
        self.is_untimed = self.nodes.pop("untimed", None) is not None
        notes = [name for name in self.scope("findings") if self.nodes[name].op == "note"]
        self.note = self.nodes.pop(*notes).name.split("/")[1] if notes else None
        self.legend = {name: self.nodes.pop(name) for name in sorted(self.scope("colour_legend"))}
        self.warnings = {name: self.nodes.pop(name) for name in sorted(self.scope("findings"))}
        assert all(set(node.input) <= set(self.nodes) for node in self.warnings.values())
        self.sources = {
            name: [edge.partition(":")[0] for edge in node.input]
            for name, node in self.nodes.items()
        }
        self.readers = collections.defaultdict(list)
        self.children = collections.defaultdict(set)
        for name, sources in self.sources.items():
            for source in sources:
                assert source in self.nodes, f"{name} has a dangling edge from {source}"
                self.readers[source].append(name)
            parts = name.split("/")
            for length in range(len(parts)) if not self.text(name, "parameter") else ():
                self.children["/".join(parts[:length])].add(parts[length])
        assert not set(self.children) & set(self.nodes), "a node is named like a scope"

    @property
    def stored(self):
        return json.loads(zlib.decompress(base64.b64decode(self.record.attr["_graphlog_record"].s)))

    def text(self, name, attribute):
        attributes = self.nodes[name].attr
        return attributes[attribute].s.decode() if attribute in attributes else ""

    def number(self, name, attribute):
        attributes = self.nodes[name].attr
        return attributes[attribute].i if attribute in attributes else None

    def shapes(self, name):
        listed = self.nodes[name].attr["_output_shapes"].list.shape
        return [[dim.size for dim in shape.dim] for shape in listed]

    @property
    def parameters(self):
        named = {self.text(name, "parameter"): name for name in self.nodes}
        return {parameter: name for parameter, name in named.items() if parameter}

    @property
    def flops(self):
        return sum(self.number(name, "flops") or 0 for name in self.nodes)

    def scope(self, prefix):
        return {name for name in self.nodes if name.startswith(f"{prefix}/")}

    def of_type(self, op):
        return [name for name, node in self.nodes.items() if node.op == op]

    def with_status(self, status):
        return {name for name in self.nodes if self.text(name, "status") == status}

    def ops_of(self, module):
        return {
            name
            for name, node in self.nodes.items()
            if within(self.text(name, "module"), module)
            if node.op != "Const" and self.text(name, "status") != "not run"
        }

    def upstream(self, *names):
        return self._reach(names, self.sources)

    def downstream(self, *names):
        return self._reach(names, self.readers)

    def reaches(self, a, b):
        """Tell whether any path leads from an op of module `a` to one of `b`."""
        return bool(self.downstream(*self.ops_of(a)) & self.ops_of(b))

    def flows(self, a, b):
        """Tell whether module `a` feeds `b` without a third module in between."""
        targets = self.ops_of(b)
        passable = {
            name: [] if self._is_third(name, a, b) else readers
            for name, readers in self.readers.items()
        }
        return bool(self._reach(self.ops_of(a), passable) & targets)

    def cyclic_scopes(self):
        """Return the scopes whose children form a cycle."""
        edges = collections.defaultdict(lambda: collections.defaultdict(set))
        for name, sources in self.sources.items():
            for source in sources:
                if self.nodes[source].op != "Const":  # drawn as a note, with no edge
                    one, other = source.split("/"), name.split("/")
                    level = next(i for i, (x, y) in enumerate(zip(one, other)) if x != y)
                    edges["/".join(one[:level])][one[level]].add(other[level])
        return {
            scope
            for scope, links in edges.items()
            if any(child in self._reach([child], links) for child in list(links))
        }

    def _is_third(self, name, a, b):
        module = self.text(name, "module")
        related = any(within(module, end) or within(end, module) for end in (a, b))
        return bool(module) and not related

    @staticmethod
    def _reach(names, links):
        reached, pending = set(), list(names)
        while pending:
            fresh = set(links.get(pending.pop(), ())) - reached
            reached |= fresh
            pending += fresh
        return reached
