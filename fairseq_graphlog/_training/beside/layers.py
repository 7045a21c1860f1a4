"""Which dropout and batch norm layers run in training mode, in one call of a model."""

from __future__ import annotations

from torch import nn

from ..._capture.compat import private, wrappers
from ..._data.beside import BATCH_NORM, DROPOUT, ActiveLayer, Evaluation
from ..._probes.modes import effect_of_training, has_called_dropout, random_state


class ActiveLayers:
    """Fills in `Evaluation.active`, as the layers are called."""

    def __init__(self, evaluation: Evaluation, model: nn.Module, called: nn.Module) -> None:
        """`called` is the model, or a part of it."""
        self.evaluation = evaluation
        self._inside = set(map(id, nn.Module.modules(called)))
        self.parts = self._inside - {id(called)}
        self.of_model = dict(_all_layers(model, evaluation.model)[0])  # by id
        self._random_state = random_state()

    def note(self, module: nn.Module | None) -> None:
        """None stands for compiled code, which hides which layers run."""
        evaluation = self.evaluation
        if module is None:
            inside = (x for key, x in self.of_model.items() if key in self._inside)
            evaluation.active = [x._replace(is_presumed=x.what == DROPOUT) for x in inside]
        elif layer := _layer(module, f"a {type(module).__name__}"):
            layer = self.of_model.get(id(module)) or layer._replace(is_unlisted=True)
            evaluation.active += [] if layer in evaluation.active else [layer]
            evaluation.averages_statistics |= layer.what == BATCH_NORM and module.momentum is None

    def end(self) -> None:
        active = self.evaluation.active
        if any(each.is_presumed for each in active) and random_state() == self._random_state:
            active[:] = [each for each in active if not each.is_presumed]


def _all_layers(outer: nn.Module, name: str) -> tuple[list[tuple[int, ActiveLayer]], bool]:
    """Return the layers that are on, by id, and whether the whole module is in training mode."""
    module, found = wrappers.unwrapped(outer), []
    is_all_on = module.training
    if layer := _layer(module, name):
        found.append((id(module), layer))
    for key, child in private.children_of(module).items():
        if child is not None:
            inside, is_on = _all_layers(child, f"{name}.{key}".lstrip("."))
            is_lone = not (module.training or private.children_of(child))
            found += [(i, x._replace(is_singled_out=True) if is_lone else x) for i, x in inside]
            is_all_on &= is_on
    return [(i, x._replace(part=name)) for i, x in found] if is_all_on else found, is_all_on


def _layer(module: nn.Module, name: str) -> ActiveLayer | None:
    what = effect_of_training(module) if module.training else None
    if what or (module.training and has_called_dropout(module)):
        return ActiveLayer(name, what or DROPOUT, name, is_presumed=not what)
    return None
