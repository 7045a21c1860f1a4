"""The kwargs-binding wrapper: fits a batch to `forward`, and names its arguments."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from .compat import private, wrappers
from .containers import Path, find_tensors, moved_to
from .tensors import parameter_devices

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ANYTHING = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class BoundCall:
    """A model with the arguments of one call, which it passes on unchanged."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def named_inputs(self) -> list[tuple[Path, Tensor]]:
        """Name each tensor after its parameter of `forward` and the path inside it."""
        parameters = _signature(self.model).parameters.values()
        names = [each.name for each in parameters if each.kind in _POSITIONAL]
        rest = [each.name for each in parameters if each.kind is Parameter.VAR_POSITIONAL]
        named = dict(zip(names, self.args))
        named[rest[0] if rest else "args"] = self.args[len(names) :]
        return find_tensors({**named, **self.kwargs})

    def on_model_device(self, modules: Sequence[nn.Module]) -> BoundCall:
        """Move the batch if the model is on one device and none of the batch is there."""
        devices = parameter_devices(modules) or {each.device for each in self.model.buffers()}
        batch = {tensor.device for _, tensor in find_tensors((self.args, self.kwargs))}
        if len(devices) != 1 or devices & batch or all(each.type == "meta" for each in batch):
            return self
        args, kwargs = moved_to((self.args, self.kwargs), devices.pop())
        return replace(self, args=args, kwargs=kwargs)


def bind(model: nn.Module, batch: Any, kwargs: Mapping[str, Any] | None) -> BoundCall:
    """Return the first reading of `batch` that fits `forward`, or raise TypeError."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    extra = dict(kwargs or {})
    example = getattr(model, "example_input_array", None)
    if type(batch) is tuple and not batch and not extra and example is not None:
        batch = example
    signature = _signature(model)
    readings = _readings(batch, signature, extra)
    problems = []
    for args, keywords in readings:
        try:
            signature.bind(*args, **keywords, **extra)
        except TypeError as problem:
            problems.append(problem)
        else:
            return BoundCall(wrappers.without_replicas(model), args, {**keywords, **extra})
    args, keywords = readings[0]
    given = [type(value).__name__ for value in args]
    given += [f"{key}={type(value).__name__}" for key, value in {**keywords, **extra}.items()]
    wanted = ", ".join(
        str(each.replace(annotation=Parameter.empty)) for each in signature.parameters.values()
    )
    raise TypeError(
        f"the batch does not fit {type(model).__name__}.forward: it wants ({wanted}) "
        f"and was given ({', '.join(given)}): {problems[0]}"
    ) from None


def _readings(
    batch: Any, signature: Signature, extra: Mapping[str, Any]
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    if type(batch) is tuple:
        return [(batch, {})]
    whole: tuple[tuple[Any, ...], dict[str, Any]] = ((batch,), {})
    net_input = _net_input(batch)
    if net_input is not None:
        meant_as_keywords = any(key in signature.parameters for key in net_input)
        if meant_as_keywords:
            return [((), dict(net_input))]
        if "net_input" not in signature.parameters:
            return [((), dict(net_input)), whole]
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        return [((), dict(batch)), whole]
    if isinstance(batch, list):
        needed = sum(
            each.kind in _POSITIONAL and each.default is Parameter.empty and each.name not in extra
            for each in signature.parameters.values()
        )
        if needed > 1 or needed == len(batch):
            return [(tuple(batch), {}), whole]
    return [whole]


def _net_input(batch: Any) -> Mapping[str, Any] | None:
    """Return the `net_input` of a fairseq sample, or of the first real one of a list."""
    if isinstance(batch, list):
        empty = (x is None or (isinstance(x, Mapping) and not x) for x in batch)
        batch = next((x for x, is_empty in zip(batch, empty) if not is_empty), None)
    if isinstance(batch, Mapping) and "net_input" in batch:
        net_input = batch["net_input"]
        return net_input if isinstance(net_input, Mapping) else None
    return None


def _signature(model: Any) -> Signature:
    model = wrappers.unwrapped(model)
    schema = getattr(model.forward, "schema", None) if private.is_scripted(model) else None
    if schema is not None:
        return Signature(
            [
                Parameter(
                    each.name,
                    Parameter.POSITIONAL_OR_KEYWORD,
                    default=each.default_value if each.has_default_value() else Parameter.empty,
                )
                for each in schema.arguments[1:]
            ]
        )
    try:
        return inspect.signature(model.forward)
    except (TypeError, ValueError):
        return _ANYTHING
