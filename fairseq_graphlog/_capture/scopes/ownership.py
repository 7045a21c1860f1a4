"""Decides, once the step is over, which module each call and each op belongs to."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from torch import nn

from ..._data.graph import lineage
from ..._data.recording import Call, Recording, calls_under, nodes_under
from ..._data.walk import parameters_of
from ..compat import private, wrappers
from .stack import ModuleCall


def assign_modules(
    recording: Recording,
    calls: Sequence[ModuleCall],
    modules: Mapping[str, nn.Module],
    extra_modules: Collection[nn.Module],
) -> None:
    """Name the calls, give each op its innermost module, and drop the calls that did nothing."""
    namer = _CallNamer(recording, modules, extra_modules)
    for each in calls:
        namer.name(each)
    for name, module in modules.items():
        if name in recording.modules_run or recording.modules[name].parameters:
            continue
        if not (
            private.children_of(module) or private.parameters_of(module) or _has_forward(module)
        ):
            recording.modules_run.add(name)  # it has nothing to run
    _assign(recording, recording.root, None)


class _CallNamer:
    """Tells each call which of the model's modules it entered, and by which attributes."""

    def __init__(
        self,
        recording: Recording,
        modules: Mapping[str, nn.Module],
        extra_modules: Collection[nn.Module],
    ) -> None:
        self._recording = recording
        self._model = modules[""]
        self._names = {id(module): name for name, module in modules.items()}
        self._extra_modules = set(map(id, extra_modules))
        self._routes: dict[tuple[int, int], tuple[str, ...]] = {}  # to modules that lie elsewhere

    def name(self, entry: ModuleCall) -> None:
        """Name one call, and note which modules ran in it."""
        recording, names = self._recording, self._names
        module, call = entry.module, entry.call
        assert module is not None
        name = names.get(id(module))
        if entry.entered_by is not None and entry.entered_by is not module:
            _note_ddp(recording, entry.entered_by, name or "")
        if name is None or recording.modules[name.partition(".")[0]].is_companion:
            recording.modules_run.update(lineage(name or ""))
            if call.through_forward and id(module) not in self._extra_modules:
                call.name = name.rpartition(".")[2] if name else wrappers.class_name(type(module))
                call.is_unit = True
                if name is None and type(own := vars(module).get("name")) is str and own:
                    call.name = call.layer = own
            return
        caller = entry.parent
        while caller is not None and id(caller.module) not in names:
            caller = caller.parent
        outer = self._model if caller is None or caller.module is None else caller.module
        call.module = name
        if name and module is not outer:
            call.route = self._route(outer, module, name)
        if entry.runs_children_unseen:
            recording.modules_run.update(names[id(m)] for m in module.modules() if id(m) in names)
        if call.children and name not in recording.modules_run:
            recording.modules_run.update(lineage(name))

    def _route(self, outer: nn.Module, module: nn.Module, name: str) -> tuple[str, ...]:
        """Return the attributes from a caller to the module; a shared one goes by the caller's."""
        outer_name = self._names[id(outer)]
        prefix = outer_name and f"{outer_name}."
        if name.startswith(prefix):
            return tuple(name[len(prefix) :].split("."))
        key = (id(outer), id(module))
        if key not in self._routes:
            self._routes[key] = _search_route(outer, module) or (name,)
        return self._routes[key]


def _note_ddp(recording: Recording, wrapper: nn.Module, name: str) -> None:
    """Note whether a wrapper of the module `name` waits for the gradient of every weight."""
    for each in wrappers.chain_of(wrapper):
        if isinstance(each, nn.parallel.DistributedDataParallel):
            is_lenient = each.find_unused_parameters or getattr(each, "static_graph", False)
            recording.unused_breaks_ddp |= not is_lenient
            recording.ignored_by_ddp.update(
                f"{name}.{weight}".lstrip(".") for weight in each.parameters_to_ignore
            )


def _has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(
        "forward" in vars(cls) for cls in type(module).__mro__ if cls is not nn.Module
    )


def _search_route(outer: nn.Module, module: nn.Module) -> tuple[str, ...]:
    """Return the fewest attributes that lead from one module to another, if any do."""
    pending: list[tuple[tuple[str, ...], nn.Module]] = [((), outer)]
    seen = {id(outer)}
    for route, parent in pending:
        for attribute, child in private.children_of(parent).items():
            if child is not None and id(child := wrappers.unwrapped(child)) not in seen:
                if child is module:
                    return (*route, *attribute.split("."))
                seen.add(id(child))
                pending.append(((*route, *attribute.split(".")), child))
    return ()


def _assign(recording: Recording, call: Call, module: str | None, layer: str = "") -> None:
    """Give the ops in a call their module, and drop the calls inside it that ran none."""
    if call.module is not None and module is None and not call.through_forward:
        # A helper such as get_normalized_probs is the criterion's work, not the model's.
        uses_weights = any(parameters_of(recording.nodes, index) for index in nodes_under(call))
        if not uses_weights and not any(c.through_forward and c.module for c in calls_under(call)):
            call.module = None
    if call.module is not None:
        module, layer = call.module, ""
    layer = call.layer or layer
    kept: list[Call | int] = []
    for child in call.children:
        if isinstance(child, int):
            node = recording.nodes[child]
            node.module, node.layer = module, layer
        else:
            _assign(recording, child, module, layer)
            if not child.children:
                call.made += child.made
                continue
        kept.append(child)
    call.children = kept
