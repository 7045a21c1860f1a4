"""Summarises a tensor's values, with no copy of it and without making a GPU wait."""

from __future__ import annotations

import collections
import contextlib
import math
from numbers import Real
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .._capture.compat import private
from .._data.recording import Condition

_PLAIN = (Tensor, torch.nn.Parameter)
# A tensor is read whole and not sampled, since finding a NaN takes that pass anyway.
_CHUNK = 1 << 19  # elements: they stay in the cache, and a float32 sum of them is accurate
_DEVICE_CHUNK = 1 << 21  # elements that an accelerator may copy at a time
_SQUARES_ARE_SAFE = (1e-12, 1e15)  # float32 holds the sum of squares of values of such an RMS


class TensorStats:
    """A tensor's numbers. On an accelerator they are pending until `Summariser.fetch`."""

    __slots__ = ("count", "is_pending", "nonzero", "norm", "peak")

    def __init__(self, count: int) -> None:
        self.count = count
        self.is_pending = False
        self.norm = 0.0
        self.peak: float | None = None  # the largest magnitude
        self.nonzero: float | None = None

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.count or 1)

    @property
    def zeros(self) -> float | None:
        """The share of the elements that are zero, if they were counted."""
        return None if self.nonzero is None else 1 - self.nonzero / (self.count or 1)

    @property
    def has_rms(self) -> bool:
        """On an accelerator, the squares of finite values may lie outside float32's range."""
        return not (self.norm in (0, math.inf) and self.condition is Condition.FINITE)

    @property
    def condition(self) -> Condition:
        size = self.norm if self.peak is None else self.peak
        if math.isfinite(size):
            return Condition.FINITE if size else Condition.ZERO
        return Condition.NAN if math.isnan(size) else Condition.INFINITE


class Reading:
    """A number that may still be on its way from a GPU. On other accelerators it has no value."""

    def __init__(self, number: object) -> None:
        self._number: Any = number if isinstance(number, (float, Real)) else None
        self._arrival: Any = None
        if isinstance(number, Tensor):
            with private.disable_torch_function():  # a step may be being recorded
                plain = None if private.is_partial(number) else plain_values(number)
                if plain is not None and plain.numel() == 1 and not plain.is_complex():
                    if plain.is_cuda:
                        self._number, self._arrival = to_host(plain)
                    elif plain.is_cpu:
                        self._number = _only_element(plain)

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or has_happened(self._arrival)

    def value(self) -> float | None:
        """Return the number, which waits unless it has arrived."""
        if self._arrival is not None:
            self._arrival.synchronize()
            self._number, self._arrival = _only_element(self._number), None
        return None if self._number is None else float(self._number)


def read_range(tensor: Tensor) -> tuple[Reading, Reading] | None:
    """Begin to read a tensor's least and greatest value, if it has any."""
    with private.disable_torch_dispatch(), contextlib.suppress(RuntimeError, TypeError):
        values = None if private.is_partial(tensor) else plain_values(tensor)
        if values is not None and values.numel():  # `aminmax` would copy a strided one
            return Reading(values.amin()), Reading(values.amax())
    return None


def _only_element(tensor: Tensor) -> Any:
    return (tensor.reshape(()) if tensor.dim() else tensor).tolist()


def has_happened(event: Any) -> bool:
    """To ask while a CUDA graph is being captured would end the capture with an error."""
    return not private.is_capturing_cuda_graph() and bool(event.query())


def to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """Start a copy. Return it and, from a GPU, the event that says when it may be read."""
    copy = tensor.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


class _Pending(NamedTuple):
    """One number of a summary, still on the device."""

    summary: TensorStats
    field: str
    result: Tensor
    factor: float  # for the elements that were left out because they repeat others


class Summariser:
    """Works at once on a CPU. Elsewhere it leaves the results on the device, to fetch together."""

    def __init__(self) -> None:
        self._pending: list[_Pending] = []
        self._streams: dict[Any, torch.device] = {}  # those that compute the pending results
        self._sent: list[tuple[list[_Pending], Tensor, Any]] = []

    def summarise(self, tensor: Tensor, peak: bool = False) -> TensorStats | None:
        """Return a tensor's numbers, or None if it has no floating-point values to read."""
        if is_dense_float32(tensor) and is_immediate(tensor):
            summary = TensorStats(tensor.numel())
            with private.disable_torch_dispatch():
                _summarise_now(summary, [tensor.data], peak)
            return summary
        if not (tensor.is_floating_point() or tensor.is_complex()) or private.is_partial(tensor):
            return None
        with private.disable_torch_dispatch():
            values = plain_values(tensor)
            if values is None:
                return None
            values, repeats = _without_repeats(values)
            return self._of_terms([values], private.local_part(tensor).numel(), repeats, peak)

    def summarise_all(self, tensors: Sequence[Tensor]) -> list[TensorStats | None]:
        """Return only their norms, with one call into torch for most of them."""
        found: dict[int, TensorStats] = {}
        by_device = collections.defaultdict(list)
        for index, tensor in enumerate(tensors):
            if is_dense_float32(tensor) and (tensor.numel() <= _CHUNK or not is_immediate(tensor)):
                by_device[tensor.device].append(index)
        for device, indices in by_device.items():
            if device.type == "cuda" and private.is_capturing_cuda_graph():
                continue
            with torch.no_grad(), private.disable_torch_dispatch():
                norms = private.foreach_norm([tensors[index] for index in indices])
                values = torch.stack(norms).tolist() if is_immediate(norms[0]) else None
            for position, index in enumerate(indices):
                summary = found[index] = TensorStats(tensors[index].numel())
                if values is None:
                    self._fetch_later(summary, "norm", norms[position], 1)
                    continue
                summary.norm = values[position]
                if not _SQUARES_ARE_SAFE[0] < summary.rms < _SQUARES_ARE_SAFE[1]:
                    del found[index]
        return [found.get(index) or self.summarise(each) for index, each in enumerate(tensors)]

    def summarise_sum(self, one: Tensor, other: Tensor) -> TensorStats | None:
        """Summarise `one + other`, which is never held whole."""
        with private.disable_torch_dispatch():
            if one.is_sparse and other.is_sparse:
                return self.summarise(one.data + other.data)
            terms = [each for each in map(plain_values, (one, other)) if each is not None]
            if [each.shape for each in terms] != [other.shape] * 2:
                return None
            return self._of_terms(terms, other.numel(), 1, peak=False)

    def count_nonzero(self, summary: TensorStats, tensor: Tensor) -> None:
        """Complete the summary that `summarise` gave for this tensor."""
        with private.disable_torch_dispatch(), contextlib.suppress(RuntimeError, TypeError):
            values = plain_values(tensor)
            if values is None:
                return
            values, repeats = _without_repeats(values)
            if not is_immediate(values):
                self._fetch_later(summary, "nonzero", _norm(values, 0), repeats)
            elif summary.condition is Condition.NAN:  # which has no sign
                summary.nonzero = repeats * sum(x.count_nonzero().item() for x in _flat([values]))
            else:  # several times quicker
                signs = (chunk.sign() for chunk in _flat([values]))
                summary.nonzero = repeats * sum(each.dot(each).item() for each in signs)

    def fetch(self) -> None:
        """Fetch all the results, with one transfer for each device and dtype."""
        for group, results in self._stacked():
            _fill_in(group, results)

    def send(self) -> None:
        """Start such transfers from a GPU, without waiting for them."""
        self._sent += [(group, *to_host(results)) for group, results in self._stacked()]

    @property
    def has_arrived(self) -> bool:
        return all(arrival is None or has_happened(arrival) for _, _, arrival in self._sent)

    def receive(self) -> None:
        """Take the results that were sent, which waits unless they have arrived."""
        while self._sent:
            group, results, arrival = self._sent.pop()
            if arrival is not None:
                arrival.synchronize()
            _fill_in(group, results)

    def _stacked(self) -> list[tuple[list[_Pending], Tensor]]:
        for stream, device in self._streams.items():
            private.current_stream(device).wait_stream(stream)
        groups = collections.defaultdict(list)
        for each in self._pending:
            groups[each.result.device, each.result.dtype].append(each)
        self._pending, self._streams = [], {}
        return [(each, torch.stack([x.result for x in each])) for each in groups.values()]

    def _of_terms(
        self, terms: Sequence[Tensor], count: int, repeats: int, peak: bool
    ) -> TensorStats | None:
        summary = TensorStats(count)
        try:
            if not terms[0].numel():
                summary.peak = 0.0
            elif is_immediate(terms[0]):
                _summarise_now(summary, terms, peak)
                summary.norm *= math.sqrt(repeats)
            else:
                norm, largest = _norms(terms)
                self._fetch_later(summary, "norm", norm, math.sqrt(repeats))
                self._fetch_later(summary, "peak", largest, 1)
        except (RuntimeError, TypeError):  # a dtype that lacks these kernels, or no memory
            return None
        return summary

    def _fetch_later(self, summary: TensorStats, field: str, result: Tensor, factor: float) -> None:
        summary.is_pending = True
        self._pending.append(_Pending(summary, field, result, factor))
        if (stream := private.current_stream(result.device)) is not None:
            self._streams[stream] = result.device


def _fill_in(group: list[_Pending], results: Tensor) -> None:
    for each, value in zip(group, results.tolist()):
        setattr(each.summary, each.field, value * each.factor)
        each.summary.is_pending = False


def is_immediate(tensor: Tensor) -> bool:
    """Tell whether a value of this tensor can be read without waiting for a device."""
    return tensor.is_cpu


def is_dense_float32(tensor: Tensor) -> bool:
    """Tell whether a tensor needs none of the special cases."""
    return (
        type(tensor) in _PLAIN
        and tensor.dtype is torch.float32
        and private.has_storage(tensor)
        and not (tensor.is_nested or private.is_transformed(tensor))
        and tensor.is_contiguous()
        and not tensor.is_meta
        and private.is_allocated(tensor)
        and tensor.numel() > 0
    )


def starts_with_nonzero(tensor: Tensor) -> bool:
    """Read the first value, if that takes no wait. It nearly always shows that not all are zero."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_plain and is_immediate(tensor) and private.has_storage(tensor) and tensor.numel()):
        return False
    with private.disable_torch_function(), private.disable_torch_dispatch():
        return not private.is_transformed(tensor) and tensor.data.as_strided((), ()).item() != 0


def plain_values(tensor: Tensor) -> Tensor | None:
    """Return a dense tensor with these values and no history, or None if they can't be read."""
    tensor = private.local_part(tensor)
    if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_nested:
        return None
    # Autograd would no longer add in place to a gradient whose storage Python has seen.
    if not (private.has_storage(tensor) or tensor.is_sparse) or private.is_transformed(tensor):
        return None
    if tensor.is_cuda and private.is_capturing_cuda_graph():
        return None
    if tensor.requires_grad:
        tensor = tensor.data  # unlike detach(), this leaves a view's history alone
    if tensor.is_sparse:
        return private.sparse_values(tensor.coalesce())
    return tensor if private.is_allocated(tensor) else None


def _without_repeats(values: Tensor) -> tuple[Tensor, int]:
    """Undo `expand`, and return how many times each element occurred."""
    repeats = 1
    for dim, stride in enumerate(() if values.is_contiguous() else values.stride()):
        if not stride and values.shape[dim]:
            repeats *= values.shape[dim]
            values = values.narrow(dim, 0, 1)
    return values, repeats


def _norms(terms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the 2-norm and the largest magnitude of the terms' sum, on their device."""
    if len(terms) == 1:
        return _norm(terms[0], 2), _norm(terms[0], math.inf)
    parts = [_norms([one + other]) for one, other in _pieces(terms, _DEVICE_CHUNK)]
    norms, peaks = map(torch.stack, zip(*parts))
    return _norm(norms, 2), _norm(peaks, math.inf)


def _norm(values: Tensor, order: float) -> Tensor:
    values = values.conj() if values.is_conj() else values  # or torch would copy it to do so
    wide = torch.promote_types(values.dtype, torch.float32)
    result: Tensor = torch.linalg.vector_norm(values, order, dtype=wide)
    return result


def _summarise_now(summary: TensorStats, terms: Sequence[Tensor], peak: bool) -> None:
    """Fill in a summary on the CPU. Values whose squares leave float32's range are scaled first."""
    squares = largest = 0.0
    for chunk in _flat(terms):
        squares += chunk.dot(chunk).item()
        if peak:
            largest = max(largest, _largest(chunk))
    summary.norm = math.sqrt(squares)
    summary.peak = largest if peak else None
    if math.isnan(squares):
        summary.peak = math.nan
    elif not _SQUARES_ARE_SAFE[0] < summary.rms < _SQUARES_ARE_SAFE[1]:
        largest = summary.peak = largest if peak else max(map(_largest, _flat(terms)))
        if 0 < largest < math.inf:
            scaled = (chunk.double() / largest for chunk in _flat(terms))
            summary.norm = largest * math.sqrt(sum(each.dot(each).item() for each in scaled))


def _largest(chunk: Tensor) -> float:
    low, high = torch.aminmax(chunk)
    return max(-low.item(), high.item())


def _flat(terms: Sequence[Tensor]) -> Iterable[Tensor]:
    """Return the terms' sum in flat chunks, in any order, as real numbers of at least float32."""
    first = terms[0]
    if len(terms) > 1 or first.dtype is not torch.float32 or not first.is_contiguous():
        return map(_flat_sum, _pieces(terms, _CHUNK))
    flat = first if first.dim() == 1 else first.view(-1)
    return (flat,) if flat.numel() <= _CHUNK else flat.chunk(math.ceil(flat.numel() / _CHUNK))


def _flat_sum(terms: Sequence[Tensor]) -> Tensor:
    chunk = terms[0] if len(terms) == 1 else terms[0] + terms[1]
    if chunk.is_complex():
        chunk = chunk.abs()
    chunk = in_memory_order(chunk)
    return chunk.float() if chunk.element_size() < 4 else chunk


def in_memory_order(tensor: Tensor) -> Tensor:
    """Flatten a tensor. Only gaps and overlaps force a copy."""
    if not tensor.is_contiguous():
        strides = tensor.stride()
        tensor = tensor.permute(sorted(range(len(strides)), key=strides.__getitem__)[::-1])
    return tensor.reshape(-1)


def _pieces(tensors: Sequence[Tensor], size: int) -> Iterator[Sequence[Tensor]]:
    """Cut tensors of one shape alike, into views of at most `size` elements."""
    first = tensors[0]
    if first.numel() <= size:
        yield tensors
        return
    dim = max((each for each in range(first.dim()) if first.shape[each] > 1), key=first.stride)
    length = max(1, size * first.shape[dim] // first.numel())
    for start in range(0, first.shape[dim], length):
        count = min(length, first.shape[dim] - start)
        yield from _pieces([each.narrow(dim, start, count) for each in tensors], size)
