"""Turns a batch into the arguments of `forward`, and names the tensors among them."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, Dict, Mapping, Tuple

from torch import Tensor, nn

from .compat import private, wrappers
from .containers import Path, find_tensors, moved_to
from .tensors import parameter_devices

_Arguments = Tuple[Tuple[Any, ...], Dict[str, Any]]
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

    def positional_names(self) -> list[str]:
        """Return the parameters of `forward` that `args` stand for."""
        parameters = _signature(self.model).parameters.values()
        return [each.name for each in parameters if each.kind in _POSITIONAL]

    def named_inputs(self) -> list[tuple[Path, Tensor]]:
        """Name each tensor after its parameter of `forward` and the path inside it."""
        parameters = _signature(self.model).parameters.values()
        names = self.positional_names()
        rest = [each.name for each in parameters if each.kind is Parameter.VAR_POSITIONAL]
        named = dict(zip(names, self.args))
        named[rest[0] if rest else "args"] = self.args[len(names) :]
        return find_tensors({**named, **self.kwargs})


def bind(model: nn.Module, batch: Any, kwargs: Mapping[str, Any] | None) -> BoundCall:
    """Return the model's call on this batch, or raise TypeError if it does not fit `forward`."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    extra = dict(kwargs or {})
    example = getattr(model, "example_input_array", None)
    if type(batch) is tuple and not batch and not extra and example is not None:
        batch = example
    signature = _signature(model)
    candidates = _candidates(batch, signature, extra)
    problems = []
    for args, keywords in candidates:
        try:
            signature.bind(*args, **keywords, **extra)
        except TypeError as problem:
            problems.append(problem)
        else:
            arguments = _on_model_device(model, (args, {**keywords, **extra}))
            return BoundCall(wrappers.without_replicas(model), *arguments)
    args, keywords = candidates[0]
    given = [type(value).__name__ for value in args]
    given += [f"{key}={type(value).__name__}" for key, value in {**keywords, **extra}.items()]
    wanted = ", ".join(
        str(each.replace(annotation=Parameter.empty)) for each in signature.parameters.values()
    )
    raise TypeError(
        f"the batch does not fit {type(model).__name__}.forward: it wants ({wanted}) "
        f"and was given ({', '.join(given)}): {problems[0]}"
    ) from None


def _on_model_device(model: nn.Module, arguments: _Arguments) -> _Arguments:
    """Move the batch if the model is on one device and none of the batch is there."""
    batch = {tensor.device for _, tensor in find_tensors(arguments)}
    if any(batch & parameter_devices([module]) for module in model.modules()):
        return arguments  # usually known from the first weight
    devices = parameter_devices(list(model.modules())) or {x.device for x in model.buffers()}
    if len(devices) != 1 or devices & batch or all(each.type == "meta" for each in batch):
        return arguments
    return moved_to(arguments, devices.pop())  # type: ignore[no-any-return]


def _candidates(batch: Any, signature: Signature, extra: Mapping[str, Any]) -> list[_Arguments]:
    """Return the ways in which the batch may be passed to `forward`, the likeliest first."""
    if type(batch) is tuple:
        return [(batch, {})]
    whole: _Arguments = ((batch,), {})
    net_input = _net_input(batch)
    if net_input is not None:
        if any(key in signature.parameters for key in net_input):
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
    """Return the `net_input` of a fairseq sample, or of the first non-empty one in a list."""
    if isinstance(batch, list):
        samples = (x for x in batch if x is not None and (not isinstance(x, Mapping) or x))
        batch = next(samples, None)
    net_input = batch["net_input"] if isinstance(batch, Mapping) and "net_input" in batch else None
    return net_input if isinstance(net_input, Mapping) else None


def _signature(model: Any) -> Signature:
    """Return the signature of `forward`, also of a wrapped or a scripted module."""
    model = wrappers.unwrapped(model)
    schema = getattr(model.forward, "schema", None) if private.is_scripted(type(model)) else None
    if schema is not None:
        kind, empty = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
        return Signature(
            [
                Parameter(x.name, kind, default=x.default_value if x.has_default_value() else empty)
                for x in schema.arguments[1:]
            ]
        )
    try:
        return inspect.signature(model.forward)
    except (TypeError, ValueError):
        return _ANYTHING
