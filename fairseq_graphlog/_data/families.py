"""The families of ops that move or copy values and compute nothing. Ops go by their names."""

from __future__ import annotations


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
# The values of several operands in one tensor.
JOINS = names("cat concat stack pad setitem copy index_copy index_put slice_scatter select_scatter")

# They keep every value of their one operand.
LAYOUT = RESHAPES | TRANSPOSES | COPIES | CASTS | REPEATS
# They pass on values of their first operand, all or some.
MOVES = LAYOUT | DETACHES | SELECTIONS | SPLITS
