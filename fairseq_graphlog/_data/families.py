"""Families of ops, by the names under which they are recorded."""

from __future__ import annotations

import math


def names(text: str) -> frozenset[str]:
    """Return these ops, each also in its in-place, augmented and reflected spelling."""
    forms = ("{}", "{}_", "i{}", "r{}")
    return frozenset(form.format(name) for name in text.split() for form in forms)


# The same values in the same order, with any shape.
RESHAPES = names("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
# The same values, with the axes in another order.
TRANSPOSES = names("t T mT transpose permute swapaxes swapdims movedim")
# The same values and shape. `identity` stands for a module that returned its input.
COPIES = names("contiguous clone alias identity cpu cuda pin_memory")
# The same values and shape, without autograd's history.
DETACHES = names("detach data")
# The same shape, and the same values but for rounding. `to` may also just change the device.
CASTS = names("to type type_as float double half bfloat16")
# The same shape, with values cut to whole numbers or to truth values.
INTEGER_CASTS = names("int long short byte char bool")
# Each value several times.
REPEATS = names("expand expand_as broadcast_to repeat repeat_interleave tile")
# Some of the first operand's values, or all of them in another order.
SELECTIONS = names(
    "getitem select narrow slice index_select masked_select gather take_along_dim as_strided "
    "flip roll"
)
# The first operand in several pieces.
SPLITS = names("chunk split unbind")
# All the values of several operands, side by side.
CONCATS = names("cat concat stack hstack vstack")
# Values of several operands in one tensor.
JOINS = CONCATS | names("pad setitem copy index_copy index_put slice_scatter select_scatter")

# They keep every value of their one operand.
LAYOUT = RESHAPES | TRANSPOSES | COPIES | CASTS | REPEATS
# They pass on values of their first operand, all or some.
MOVES = LAYOUT | DETACHES | SELECTIONS | SPLITS

# The families above compute nothing. These do.
SUMS = names("add sub subtract")
SCALINGS = names("mul multiply div divide truediv true_divide")
# They apply the last layer too, whose weight comes before the targets.
FUSED_LOSSES = names("linear_cross_entropy")
# The operand after the prediction holds the targets: classes, or values to come close to.
CLASS_LOSSES = FUSED_LOSSES | names("cross_entropy nll_loss")
REGRESSION_LOSSES = names(
    "mse_loss l1_loss smooth_l1_loss huber_loss gaussian_nll_loss dist binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
# Adding the same number to all their inputs does not change their result.
SHIFT_INVARIANT = names(
    "softmax log_softmax _softmax _log_softmax gumbel_softmax cross_entropy cross_entropy_loss "
    "batch_norm instance_norm layer_norm group_norm native_batch_norm native_layer_norm "
    "native_group_norm"
)

# The ops that give a NaN outside this range of their input. A whole power has no such range.
DOMAINS = {
    **dict.fromkeys(names("sqrt rsqrt log log2 log10 pow"), (0, math.inf)),
    **dict.fromkeys(names("acos arccos asin arcsin atanh arctanh erfinv"), (-1, 1)),
    **dict.fromkeys(names("acosh arccosh"), (1, math.inf)),
    **dict.fromkeys(names("log1p"), (-1, math.inf)),
    **dict.fromkeys(names("logit"), (0, 1)),
}
