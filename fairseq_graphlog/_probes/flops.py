"""The FLOPs of each op's forward pass.

Each heavy op has a formula, which gives its multiply-adds. One of those counts 2 FLOPs.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .._capture.compat import private
from .._capture.ops import Op, PendingOp, exact_names
from .._capture.probe import Probe
from .._data.metrics import FLOPS
from .._data.recording import RecordedNode

_Formula = Callable[..., int]  # called with the op's first result, then its arguments
_FORMULAS: dict[str, _Formula] = {}
# Ops whose cost grows faster than their tensors, but that have no formula here.
_HEAVY_FAMILIES = ("linalg_", "_linalg_", "fft_", "_fft_")
_HEAVY = exact_names(
    "stft istft cdist pdist _cdist_forward cholesky cholesky_solve cholesky_inverse svd qr lu "
    "lu_solve inverse pinverse det logdet slogdet triangular_solve matrix_power matrix_exp kron "
    "chain_matmul grid_sample grid_sampler grid_sampler_2d grid_sampler_3d ctc_loss _trilinear "
    "_sparse_mm _sparse_addmm sparse_sampled_addmm hspmm smm spmm sspaddmm cov corrcoef "
    "miopen_rnn cudnn_convolution mkldnn_convolution mkldnn_linear _slow_conv2d_forward "
    "_flash_attention_forward _efficient_attention_forward _weight_int8pack_mm _weight_int4pack_mm "
    "_weight_int4pack_mm_for_cpu linear_cross_entropy"
)
_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LIGHT = frozenset({"linalg_norm", "linalg_vector_norm", "fft_fftshift", "fft_ifftshift"})


class Flops(Probe):
    """Counts the heavy ops, and marks those that have no formula."""

    metrics = (FLOPS,)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        op, result = pending.op, outputs[0]
        formula = _FORMULAS.get(op.qualified_name if op.is_custom else op.name)
        if formula is None:
            node.uncounted = _is_heavy(op)
        elif any(map(_is_sparse, pending.tensors)):  # its work depends on how many elements are set
            node.uncounted = True
        else:
            options = {key: value for key, value in pending.kwargs.items() if key != "out"}
            try:
                multiply_adds = int(formula(result, *pending.args, **options))
                node.metrics[FLOPS.name] = 2 * multiply_adds * _mapped_copies(result)
            except (TypeError, ValueError, LookupError, RuntimeError, AttributeError):
                node.uncounted = True  # nested tensors, or a rare form of the call


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided and "sparse" in str(tensor.layout)


def _is_heavy(op: Op) -> bool:
    if op.is_custom or op.is_compiled:
        return not op.is_collective
    return op.name in _HEAVY or (op.name.startswith(_HEAVY_FAMILIES) and op.name not in _LIGHT)


def _mapped_copies(result: Tensor) -> int:
    """Under vmap, an op sees one example's shapes and works on all."""
    whole = private.without_transforms(result)
    return 1 if whole is result else whole.numel() // (result.numel() or 1)


def _formula(ops: str) -> Callable[[_Formula], _Formula]:
    """Register a formula for these ops, whose names are separated by spaces."""

    def register(formula: _Formula) -> _Formula:
        _FORMULAS.update(dict.fromkeys(exact_names(ops), formula))
        return formula

    return register


@_formula(
    "linear matmul linalg_matmul mm bmm mv dot vdot inner _int_mm _scaled_mm scaled_mm "
    "quantized::linear quantized::linear_dynamic quantized::linear_dynamic_fp16 "
    "quantized::linear_relu quantized::linear_relu_dynamic quantized::linear_relu_dynamic_fp16"
)
def _product(out: Tensor, input: Tensor, *_: Any, **__: Any) -> int:
    return out.numel() * input.shape[-1]


@_formula("grouped_mm _grouped_mm _scaled_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(out: Tensor, left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    # Between two matrices it is the summed dimension that is split into groups.
    groups = len(out) if left.dim() == right.dim() == 2 else 1
    return out.numel() * left.shape[-1] // groups


@_formula(" ".join(f"quantized::conv{n}d{end}" for n in "123" for end in ("", "_relu", "_dynamic")))
def _quantized_convolution(out: Tensor, input: Tensor, packed: Any, *_: Any, **__: Any) -> int:
    return _convolution(out, input, packed.weight())


@_formula("rmatmul")
def _reflected_product(out: Tensor, right: Tensor, left: Tensor) -> int:
    return out.numel() * left.shape[-1]


@_formula("addmm addmm_ baddbmm baddbmm_ addmv addmv_")
def _added_product(out: Tensor, input: Tensor, *factors: Tensor, **named: Any) -> int:
    left = (
        factors[0] if factors else next(named[k] for k in ("mat1", "batch1", "mat") if k in named)
    )
    return out.numel() * left.shape[-1]


@_formula("addbmm addbmm_")
def _summed_products(out: Tensor, input: Tensor, batch1: Tensor, *_: Any, **__: Any) -> int:
    return out.numel() * batch1.shape[0] * batch1.shape[-1]


@_formula("bilinear")
def _bilinear(out: Tensor, input1: Tensor, input2: Tensor, *_: Any, **__: Any) -> int:
    return out.numel() * (input1.shape[-1] + 1) * input2.shape[-1]


@_formula("tensordot")
def _tensordot(result: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    return math.isqrt(a.numel() * b.numel() * result.numel())


@_formula("einsum")
def _einsum(out: Tensor, equation: str, *operands: Any) -> int:
    if not isinstance(equation, str):
        raise TypeError("the sublist form")
    if len(operands) == 1 and not isinstance(operands[0], Tensor):
        operands = tuple(operands[0])
    if len(operands) == 1:
        return 0
    inputs, _arrow, kept = equation.replace(" ", "").partition("->")
    left, right = (  # with more operands, the cost depends on the order of contraction
        _sizes_by_letter(term, tensor) for term, tensor in zip(inputs.split(","), operands)
    )
    summed = [letter for letter in left if letter in right and letter not in kept]
    return out.numel() * math.prod(left[letter] for letter in summed) if summed else 0


def _sizes_by_letter(term: str, tensor: Tensor) -> dict[str, int]:
    head, _, tail = term.partition("...")
    return dict([*zip(head, tensor.shape), *zip(reversed(tail), reversed(tensor.shape))])


@_formula("conv1d conv2d conv3d")
def _convolution(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return out.numel() * math.prod(weight.shape[1:])


@_formula("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return input.numel() * math.prod(weight.shape[1:])


@_formula("convolution _convolution")
def _any_convolution(out: Tensor, input: Tensor, weight: Tensor, *options: Any) -> int:
    transposed = options[4]
    return (_transposed_convolution if transposed else _convolution)(out, input, weight)


@_formula("conv_tbc")
def _time_major_convolution(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return out.numel() * weight.shape[0] * weight.shape[1]


@_formula(
    "scaled_dot_product_attention _scaled_dot_product_attention "
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention flex_attention"
)
def _attention(out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return math.prod(out.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


@_formula("multi_head_attention_forward")
def _time_major_attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any
) -> int:
    bias_k, _, add_zero_attn = options[4:7]
    static_k = named.get("static_k")
    keys = key.shape[0] + (bias_k is not None) if static_k is None else static_k.shape[1]
    return _projected_attention(query, key, value, keys + bool(add_zero_attn))


@_formula("_native_multi_head_attention")
def _batch_first_attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> int:
    return _projected_attention(query, key, value, key.shape[-2])


@_formula("_transformer_encoder_layer_fwd")
def _fused_encoder_layer(out: Tensor, src: Tensor, *options: Any) -> int:
    hidden = options[13].shape[0]
    return sum(
        _projected_attention(part, part, part, part.shape[-2]) + 2 * part.numel() * hidden
        for part in (src.unbind() if src.is_nested else [src])
    )


def _projected_attention(query: Tensor, key: Tensor, value: Tensor, keys: int) -> int:
    projections = (2 * query.numel() + key.numel() + value.numel()) * query.shape[-1]
    return projections + 2 * query.numel() * keys


@_formula("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(
    out: Tensor, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *_: Any, **__: Any
) -> int:
    return math.prod(input.shape[:-1]) * (w_ih.numel() + w_hh.numel())


@_formula("mkldnn_rnn_layer")
def _recurrent_layer(out: Tensor, input: Tensor, w_ih: Tensor, w_hh: Tensor, *_: Any) -> int:
    return _cell(out, input, None, w_ih, w_hh)


@_formula("_cudnn_rnn")
def _cudnn_recurrent(out: Tensor, input: Tensor, weights: Sequence[Tensor], *_: Any) -> int:
    return math.prod(input.shape[:-1]) * sum(each.numel() for each in weights if each.dim() == 2)


@_formula("quantized_lstm quantized_gru")
def _quantized_recurrent(out: Tensor, input: Tensor, *rest: Any, **_: Any) -> int:
    cells = rest[2 if isinstance(rest[1], Tensor) else 1]
    packed = (each for cell in cells for each in cell.__getstate__()[0][4])
    return math.prod(input.shape[:-1]) * sum(map(_packed_size, packed))


@_formula(" ".join(f"quantized::quantized_{kind}_cell_dynamic" for kind in _CELLS))
def _quantized_cell(out: Tensor, input: Tensor, hx: Any, w_ih: Any, w_hh: Any, *_: Any) -> int:
    return math.prod(input.shape[:-1]) * (_packed_size(w_ih) + _packed_size(w_hh))


def _packed_size(packed: Any) -> int:
    return int(packed.__getstate__()[0][0].numel())


@_formula("lstm gru rnn_tanh rnn_relu")
def _recurrent(out: Tensor, input: Tensor, *rest: Any) -> int:
    is_packed = input.dim() == 2
    matrices = [weight for weight in rest[2 if is_packed else 1] if weight.dim() == 2]
    return math.prod(input.shape[:-1]) * sum(weight.numel() for weight in matrices)
