"""Several models that are recorded as one."""

from __future__ import annotations

from typing import Collection, Mapping

from torch import nn

from ..compat import private


class Models(nn.Module):
    """Holds models under their names. It is never called, and they do not know of it."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, model in models.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"a model's name must be a string that is not empty, not {name!r}")
            if not isinstance(model, nn.Module):
                raise TypeError(f"{name!r} must be a torch.nn.Module, not {type(model).__name__}")
        self.only: str | None = None  # the one model whose graph this is, without its name
        # add_module would refuse a name such as "train".
        private.children_of(self).update(models)

    def add(self, name: str, model: nn.Module) -> None:
        """Take one more model into the recording, which may be running."""
        private.children_of(self)[name] = model

    def keep(self, names: Collection[str]) -> None:
        """Leave the other models out of the recording, which may be running."""
        children = private.children_of(self)
        for name in children.keys() - names:
            del children[name]
        self.only = next(iter(names)) if len(names) == 1 else None


def root_of(model: nn.Module) -> nn.Module:
    if isinstance(model, Models) and model.only is not None:
        model = private.children_of(model)[model.only]
    return model
