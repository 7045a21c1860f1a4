"""`no gradient`, `zero gradient` and `not run`: trainable parameters that cannot learn.

The *cut* of a parameter without a gradient is where its path to the loss breaks.
"""

from __future__ import annotations

import collections
import itertools
import math
from dataclasses import replace
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from .._data.families import (
    CLASS_LOSSES,
    CONCATS,
    MOVES,
    REGRESSION_LOSSES,
    SCALINGS,
    SELECTIONS,
    SHIFT_INVARIANT,
    SUMS,
    names,
)
from .._data.findings import GRADIENTS, INFO, WARNING, Doubt
from .._data.graph import Kind, Status, lineage
from .._data.recording import UNSEEN_DETACH, Block, Condition, RecordedNode, Recording, Role
from .._data.usage import (
    WeightUses,
    detaches,
    is_under_no_grad,
    modules_that_ran,
    no_grad_entries,
    parameter_usage,
    passes_gradient,
)
from .._data.walk import downstream_of, reachable, upstream_of
from .dataflow import (
    elements_of,
    is_weight,
    out_of_reach,
    rank_of,
    shape_of,
    sources_of,
    value_origins,
)
from .problems import (
    MAX_LISTED,
    MAX_WIDTH,
    Culprit,
    Problem,
    backward_block,
    check,
    culprit,
    home_of,
    line_key,
    more_modules,
    name_owners,
    shortened,
)
from .targets import find_uncounted

_ADDITIVE = SUMS | CONCATS | names("updated")
_AFFINE = names(
    "linear addmm bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_LOSSES = CLASS_LOSSES | REGRESSION_LOSSES
_JOINING_TERMS = _ADDITIVE | SCALINGS | MOVES | names("neg sum mean nansum nanmean")
_PRODUCTS = names("mul multiply")
_PICKS = SELECTIONS | names("where masked_fill mul multiply")
_RANDOM_OR_ROUTING = names("bernoulli rand rand_like uniform multinomial topk argmax")

# The advice for a missing gradient.
_REMOVE_CUT = "Remove the cut, or freeze these weights"
_WAITING = "These weights have their own optimizer, which did not step, so this may be intended"
_HELPER = "No optimizer holds this model, so this may be intended"
_SPARE = "It is one of several results that are returned, so this may be intended"
_CHOOSES = "What runs under it gives only indices, so this may be intended"
_HIDDEN = "A recorded step cannot see inside compiled or scripted code: use `trace` to look there"
# And for one that is zero.
_ZERO_INIT = "A factor there starts at zero but learns, so this will pass"
_SKIPPED = "A random draw or a router skipped this branch, so the next batch may differ"
_UNMATCHED = "A mask or an index picks none of this part, so the next batch may differ"
_SWITCHED_OFF = "This term of the loss has the weight 0, so this may be intended"
_ZERO_FACTOR = (
    "Its other factor is zero for every example, as advantages are when all the rewards of a group"
    " are equal. Check the rewards, weights or mask that it is made of"
)
_DEAD = "Look there for a dead activation, a mask, or two factors that are both zero"
# With any other advice, the finding is a warning.
_MAY_BE_INTENDED = (
    _WAITING,
    _HELPER,
    _SPARE,
    _CHOOSES,
    _HIDDEN,
    _ZERO_INIT,
    _SKIPPED,
    _UNMATCHED,
    _SWITCHED_OFF,
)
_BREAKS_DDP = (
    'Under DistributedDataParallel they cause "Expected to have finished reduction":'
    " use them, freeze them, or pass --find-unused-parameters (find_unused_parameters=True)"
)


class Cut(NamedTuple):
    """The first op that passes no gradient back, or the last op of a path that leads nowhere."""

    node: int
    reaches_loss: bool  # the values go on to the loss, though no gradient comes back
    is_spare: bool = False  # it leads nowhere because the caller wanted only other results


_UNBROKEN = Cut(-1, True)  # autograd had a path to the loss, yet no gradient came down it


class _Blockage(NamedTuple):
    """Ops that keep a gradient from some parameters, for one reason."""

    ops: Sequence[int]  # the message names the first
    affected: Sequence[int]
    reason: str  # the op's name follows it in the message
    advice: str


@check("no gradient", subject=GRADIENTS)
def no_gradient(recording: Recording) -> Iterable[Problem]:
    """Find the parameters that the backward pass never reached."""
    blockages, seen = [], recording.observations
    # The cuts of one no_grad block are one cause. Any other cut is a cause of its own.
    causes: dict[Cut | int, dict[Cut, list[int]]] = collections.defaultdict(dict)
    for cut, parameters in parameters_by_cut(recording).items():
        if not feeds_skipped_layers(recording, cut):
            is_no_grad = is_under_no_grad(recording.nodes[cut.node])
            causes[seen.no_grad_blocks.get(cut.node, cut) if is_no_grad else cut][cut] = parameters
    for cuts in causes.values():
        ranked = sorted(cuts, key=lambda cut: (not cut.reaches_loss, cut.node))
        ops, (reason, advice) = [cut.node for cut in ranked], _explain(recording, ranked[0])
        if ranked[0].is_spare:
            advice = _BREAKS_DDP if _breaks_ddp(recording, cuts[ranked[0]]) else _SPARE
        by_advice: dict[str, list[int]] = {_HELPER: [], advice: [], _WAITING: []}
        for index in itertools.chain(*cuts.values()):
            if index in seen.in_helper_models:
                by_advice[_HELPER].append(index)
            else:
                by_advice[_WAITING if index in seen.awaiting_step else advice].append(index)
        for each, affected in by_advice.items():
            if affected:
                blockages.append(_Blockage(ops, affected, reason, advice=each))
    return _merge(recording, "no gradient reaches {}", blockages)


def _explain(recording: Recording, cut: Cut) -> tuple[str, str]:
    """Return why no gradient passes a cut, and what to do."""
    node = recording.nodes[cut.node]
    leaves_torch = any(recording.nodes[i].role is Role.EXIT for i in recording.readers[cut.node])
    if not cut.reaches_loss:
        user = "only Python code" if leaves_torch else "nothing"
        return f"{user} uses the result of", "Use it in the loss, or freeze these weights"
    if _is_hidden_code(node) and passes_gradient(node):
        return "the weights are unused, or cut off from the loss, inside", _HIDDEN
    if node.role is Role.EXIT or (node.role is Role.DETACH and leaves_torch):
        advice = "Compute it with torch ops, which autograd can follow"
        return "a tensor is rebuilt from the Python or numpy values taken at", advice
    if node.op == UNSEEN_DETACH:
        advice = "Look there, or just before, for `Variable(x)` or a write through `.data`"
        return "the path to the loss is cut by an", advice
    if node.role is Role.DETACH:
        return "the path to the loss is cut by", _REMOVE_CUT
    if is_under_no_grad(node):
        advice = _CHOOSES if _gives_only_indices(recording, cut.node) else _REMOVE_CUT
        return "the path to the loss is cut by no_grad, starting with", advice
    if node.block is not None and not node.block.differentiable:
        advice = "Pass it an input that does, or checkpoint with `use_reentrant=False`"
        return "no input requires a gradient, so autograd skips", advice
    if passes_gradient(node):
        return "the path to the loss is cut inside", _REMOVE_CUT
    advice = "Use a differentiable approximation, or a straight-through estimator"
    return "there is no derivative of", advice


def _gives_only_indices(recording: Recording, first: int) -> bool:
    """Tell whether no float leaves a no_grad block, as when it picks the keys to attend to."""
    nodes = recording.nodes

    def is_inside(index: int) -> bool:
        return is_under_no_grad(nodes[index]) and any("float" in x for x in nodes[index].dtypes)

    inside = downstream_of(recording.readers, [first], is_inside)
    # `topk` gives both values and indices.
    edges = (
        edge
        for i in inside
        for each in recording.readers[i]
        for edge in nodes[each].inputs
        if edge[0] == i and not is_under_no_grad(nodes[each])
    )
    return not any("float" in nodes[index].dtypes[slot] for index, slot in edges)


def parameters_by_cut(recording: Recording) -> dict[Cut, list[int]]:
    """Group the trainable parameters that were used but got no gradient by their cut."""
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    nodes = recording.nodes
    missed = [i for i in _untrained(recording, usage) if nodes[i].gradient is None]
    missed = [index for index in missed if usage[index] is Status.OK]
    # Of several losses, the cut is on the way to those that come before the weight's own step.
    every = frozenset(index for index, _ in recording.losses)
    losses = dict.fromkeys(missed, every)
    for step in recording.observations.updates.steps if recording.is_whole_step else ():
        own = [*filter(losses.__contains__, step.weights), *out_of_reach(recording, step)]
        losses.update(dict.fromkeys(own, frozenset(step.losses) or every))
    cuts = {each: _find_cuts(recording, each) for each in set(losses.values())}
    by_cut = collections.defaultdict(list)
    for index, ends in sorted(losses.items()):
        if cuts[ends].get(index, _UNBROKEN) != _UNBROKEN:
            by_cut[cuts[ends][index]].append(index)
    return dict(sorted(by_cut.items()))


def _untrained(recording: Recording, parameters: Iterable[int]) -> list[int]:
    """Leave out the parameters that another micro-batch of the update trains."""
    elsewhere = recording.observations.updates.trained_elsewhere
    return [index for index in parameters if index not in elsewhere]


def feeds_skipped_layers(recording: Recording, cut: Cut) -> bool:
    """Tell whether a result went to a module that skipped all its layers, as LayerDrop may."""
    return not cut.reaches_loss and any(
        cut.node in nodes for nodes in recording.idle_list_inputs.values()
    )


def _find_cuts(recording: Recording, losses: frozenset[int]) -> dict[int, Cut]:
    """Give each node that could get a gradient the likeliest of the cuts that come after it."""
    nodes, uses, entries = recording.nodes, WeightUses(recording), no_grad_entries(recording)
    before_loss = upstream_of(nodes, losses)
    spare = _spare_results(recording)
    cuts: dict[int, Cut] = {}
    for index in reversed(range(len(nodes))):
        is_parameter = nodes[index].kind is Kind.PARAMETER
        if index in losses or not (is_parameter or passes_gradient(nodes[index])):
            continue
        found = []
        readers = uses.users_of(index) if is_parameter else recording.readers[index]
        for reader in readers:
            if not passes_gradient(nodes[reader]):
                if reader in before_loss:
                    found.append(Cut(entries.get(reader, reader), True))
            elif cuts.get(reader, _UNBROKEN) != _UNBROKEN:
                found.append(cuts[reader])
            elif reader in before_loss:
                may_hide_cut = nodes[reader].block is not None or _is_hidden_code(nodes[reader])
                found.append(Cut(reader, True) if may_hide_cut else _UNBROKEN)
        if not found and is_parameter:
            found = [Cut(entries.get(each, each), False) for each in readers]
        end = Cut(index, False, is_spare=index in spare)
        cuts[index] = max(found, key=lambda cut: _rank(recording, cut), default=end)
    return cuts


def _spare_results(recording: Recording) -> set[int]:
    """Return the results that nobody reads, of modules that learn from their other results.

    A loss is never spare: it was computed to be added to the others.
    """
    nodes, origins = recording.nodes, value_origins(recording.nodes)
    trained = (node for node in nodes if node.parameter and node.gradient is not None)
    learning = {module for node in trained for module in lineage(node.module or "")}
    returned = {origins[i] for i, by in recording.observations.returned.items() if by in learning}
    spare = {i for i in returned if rank_of(nodes[i]) and nodes[i].op not in _LOSSES}
    return {i for i, origin in enumerate(origins) if origin in spare and not recording.readers[i]}


def _rank(recording: Recording, cut: Cut) -> tuple[bool, bool, int, int]:
    """Prefer a cut on the way to the loss, one that is not spare, a deliberate one, the latest."""
    node = recording.nodes[cut.node]
    if cut == _UNBROKEN:
        certainty = 1
    elif passes_gradient(node):
        certainty = 0
    else:
        certainty = 3 if detaches(node) or not node.grad_enabled else 2
    return cut.reaches_loss, not cut.is_spare, certainty, cut.node


def _is_hidden_code(node: RecordedNode) -> bool:
    """Tell whether a node stands for code, such as compiled code, whose ops cannot be seen."""
    return node.role is Role.OPAQUE and node.block is None


@check("zero gradient", subject=GRADIENTS)
def zero_gradient(recording: Recording) -> Iterable[Problem]:
    """Find the modules all of whose weights get a gradient of exactly zero."""
    nodes = recording.nodes
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    zero = [i for i in _untrained(recording, usage) if nodes[i].gradient is Condition.ZERO]
    zero = [index for index in zero if usage[index] is Status.OK]
    if zero:  # often just the bias of attention's keys, in a module that does learn
        learning = {m for i in usage if nodes[i].gradient for m in lineage(home_of(recording, i))}
        zero = [index for index in zero if home_of(recording, index) not in learning]
    if not zero:
        return []
    zero_inits = _zero_inits(recording)
    factors, learns = zero_factors(recording), any(nodes[i].gradient for i in usage)
    causes, by_cause = _find_causes(recording, zero_inits, factors), collections.defaultdict(list)
    stop_all = set() if learns else factors
    of_bad_targets = {index for each in find_uncounted(recording) for index in each.effects}
    for index in zero:
        if index in causes and causes[index] not in of_bad_targets:
            by_cause[causes[index]].append(index)
    draws = (index for index, node in enumerate(nodes) if node.op in _RANDOM_OR_ROUTING)
    random = downstream_of(recording.readers, draws)
    terms = _terms_of_losses(recording)
    blockages, reason = [], "it becomes zero on its way back through"
    for cause, affected in sorted(by_cause.items()):
        if cause in zero_inits:
            advice = _ZERO_INIT
        elif cause in terms and _has_weight_zero(recording, cause):
            advice = _SWITCHED_OFF
        elif cause in stop_all:
            advice = _ZERO_FACTOR
        elif _is_skipped_branch(recording, nodes[cause], random):
            advice = _SKIPPED
        elif nodes[cause].op in CONCATS and _is_picked_from(recording, cause):
            advice = _UNMATCHED
        elif _is_bias_that_cancels(recording, cause, affected):
            continue
        else:
            advice = _DEAD
        blockages.append(_Blockage([cause], affected, reason, advice=advice))
    problems = _merge(recording, "the gradient of {} is exactly zero", blockages)
    return [
        replace(x, doubt=Doubt.ZERO_FACTOR if x.causes[0] in stop_all else _doubt(recording, x))
        for x in problems
    ]


def zero_factors(recording: Recording) -> set[int]:
    """Return the products outside the layers with a factor for each example, all of them zero."""
    nodes = recording.nodes

    def is_zeros(index: int) -> bool:
        while nodes[index].values is None and nodes[index].op in MOVES and nodes[index].inputs:
            index = nodes[index].inputs[0][0]
        node = nodes[index]
        return node.values is Condition.ZERO and not node.requires_grad and elements_of(node) > 1

    products = (i for i, x in enumerate(nodes) if x.op in _PRODUCTS and x.gradient and not x.module)
    return {index for index in products if any(map(is_zeros, sources_of(nodes[index])))}


def _doubt(recording: Recording, problem: Problem) -> Doubt:
    """Tell a dead layer from a head that the loss leaves out, and from a satisfied margin."""
    nodes, cause = recording.nodes, problem.causes[0]
    if nodes[cause].op in CONCATS:
        return Doubt.LEFT_OUT
    zeros = downstream_of(recording.readers, [cause], lambda i: nodes[i].values is Condition.ZERO)
    is_term = any(nodes[i].values is Condition.ZERO and not rank_of(nodes[i]) for i in zeros)
    return Doubt.ZERO_TERM if is_term else Doubt.GRADIENT


def _zero_inits(recording: Recording) -> set[int]:
    """Return the ops that multiply by a zero which this step's update will change, as in LoRA."""
    nodes = recording.nodes

    def gets_gradient(index: int) -> bool:
        return passes_gradient(nodes[index]) and nodes[index].gradient is not Condition.ZERO

    learning = (index for index, node in enumerate(nodes) if is_weight(node) and node.gradient)
    changing = downstream_of(recording.readers, learning, gets_gradient)
    zeros = {index for index in changing if nodes[index].values is Condition.ZERO}
    readers = {i for zero in zeros for i in recording.readers[zero] if i in changing}
    return {index for index in readers if not zeros.isdisjoint(_factors(recording, nodes[index]))}


def _factors(recording: Recording, op: RecordedNode) -> set[int]:
    """Return the operands that an op multiplies by the others, and not those it adds, as a bias."""
    if len(op.inputs) < 2 or op.op in _ADDITIVE:
        return set()
    nodes = recording.nodes
    vectors = [i for i in sources_of(op) if is_weight(nodes[i]) and rank_of(nodes[i]) <= 1]
    biases = vectors if op.op in _AFFINE else vectors[1:]  # a norm's first vector is its gain
    return set(sources_of(op)).difference(biases)


def _terms_of_losses(recording: Recording) -> set[int]:
    """Return the nodes that are only scaled and summed on their way to a loss that trains."""
    nodes = recording.nodes

    def trains(loss: int) -> bool:
        reached = upstream_of(
            nodes,
            [loss],
            lambda i: passes_gradient(nodes[i]) and nodes[i].gradient != Condition.ZERO,
        )
        return any(is_weight(nodes[each]) and nodes[each].gradient for each in reached)

    def terms(index: int) -> list[int]:
        sources = sources_of(nodes[index]) if nodes[index].op in _JOINING_TERMS else []
        if nodes[index].module is not None:
            return sources
        # Of what a model returns, only a single number is a loss, and not a prediction.
        return [i for i in sources if nodes[i].module is None or not rank_of(nodes[i])]

    return reachable(filter(trains, {index for index, _ in recording.losses}), terms)


def _has_weight_zero(recording: Recording, cause: int) -> bool:
    """Tell whether an op that makes a gradient zero does so by one constant number.

    The number itself may be the batch's, and so is not always recorded.
    """
    op = recording.nodes[cause]
    operands = [recording.nodes[each] for each in sources_of(op)]
    if op.op in SUMS:
        return any(each.name == "alpha" for each in op.arguments)
    if op.op in CONCATS:  # single terms, which a vector of weights multiplies
        is_weighted = any(recording.nodes[i].op in SCALINGS for i in recording.readers[cause])
        return is_weighted and not any(map(rank_of, operands))
    constants = [each for each in operands if each.shapes and not passes_gradient(each)]
    is_number = all(math.prod(shape_of(each)) == 1 for each in constants)
    has_one_term = sum(map(passes_gradient, operands)) == 1 and not op.operands
    return op.op in SCALINGS and op.values is Condition.ZERO and has_one_term and is_number


def _is_skipped_branch(recording: Recording, op: RecordedNode, random: set[int]) -> bool:
    """Recognise stochastic depth that dropped every example, and an expert that got no token."""
    for source, output in op.inputs:
        operand = recording.nodes[source]
        if operand.shapes and 0 in (operand.shapes[output] or ()):
            return True
        is_switch = operand.values is Condition.ZERO or operand.dtypes == ("bool",)
        if is_switch and source in random and len(op.inputs) > 1 and op.op not in _AFFINE:
            return True
    return False


def _is_picked_from(recording: Recording, joined: int) -> bool:
    """Tell whether a tensor chooses what the loss reads of this one, as among a detector's anchors.

    The search ends at a slice, which would leave out the same part in each batch.
    """
    nodes = recording.nodes

    def is_followed(index: int) -> bool:
        is_slice = nodes[index].op in SELECTIONS and len(nodes[index].inputs) == 1
        return bool(nodes[index].gradient) and not is_slice

    later = (nodes[each] for each in downstream_of(recording.readers, [joined], is_followed))
    operands = (nodes[i] for op in later if op.op in _PICKS for i in sources_of(op))
    return any(x.dtypes[:1] in (("bool",), ("int64",)) for x in operands)


def _find_causes(recording: Recording, zero_inits: set[int], factors: set[int]) -> dict[int, int]:
    """For each node, find the nearest op downstream that still got a gradient other than zero.

    Of several paths, the one with a factor of zero carried the loss. The others are at rest, as a
    penalty is at its minimum. An op that only adds is to blame least: its paths cancel each other.
    """

    def blame(cause: int) -> tuple[bool, bool, int]:
        return cause not in factors, nodes[cause].op in SUMS, cause

    nodes = recording.nodes
    causes: dict[int, int] = {}
    for index in reversed(range(len(nodes))):
        options = []
        for reader in recording.readers[index]:
            if nodes[reader].gradient or reader in zero_inits:
                options.append(reader)
            elif reader in causes and passes_gradient(nodes[reader]):
                options.append(causes[reader])
        if options:
            causes[index] = min(options, key=blame)
    return causes


def _is_bias_that_cancels(recording: Recording, cause: int, affected: list[int]) -> bool:
    """Tell whether all that is affected is a bias with no effect by design, as before a softmax."""
    is_lone_bias = len(affected) == 1 and rank_of(recording.nodes[affected[0]]) <= 1
    cancels = (
        cause in recording.readers[affected[0]] or recording.nodes[cause].op in SHIFT_INVARIANT
    )
    return is_lone_bias and cancels


def _merge(recording: Recording, opening: str, blockages: list[_Blockage]) -> Iterator[Problem]:
    """Give one problem for each line of code. The affected modules fill the `{}` of `opening`."""
    groups = collections.defaultdict(list)
    places: dict[Block | int, Culprit] = {}  # so that a block is searched only once
    for each in blockages:
        key = backward_block(recording.nodes[each.ops[0]]) or each.ops[0]
        place = places[key] = places.get(key) or culprit(recording, each.ops[0], in_backward=True)
        groups[each.reason, each.advice, place.op, line_key(place.location)].append((place, each))
    usage = parameter_usage(recording) if groups else {}
    for (reason, advice, _, _), group in groups.items():
        first, *others = dict.fromkeys(place for place, _ in group)
        affected = sorted(index for _, each in group for index in each.affected)
        owners = [name or "the whole model" for name in name_owners(recording, affected, usage)]
        message = f"{opening.format(shortened(owners))}: {reason} {first.text}"
        if modules := [each.module for each in others]:
            is_short = len(text := ", ".join(modules)) <= MAX_WIDTH // 2
            message += f", and likewise in {text if is_short else more_modules(len(modules))}"
        yield Problem(
            first,
            f"{message}. {advice}",
            causes=[index for _, each in group for index in each.ops],
            level=INFO if advice in _MAY_BE_INTENDED else WARNING,
            affected=affected,
            modules=modules,
        )


@check("not run", subject=GRADIENTS)
def not_run(recording: Recording) -> Iterable[Problem]:
    if not recording.is_whole_step:
        return []
    nodes, usage = recording.nodes, parameter_usage(recording)
    trainable = (index for index in _untrained(recording, usage) if nodes[index].requires_grad)
    unused = [i for i in trainable if nodes[i].gradient is None and usage[i] is Status.NOT_RUN]
    ran = modules_that_ran(recording, usage) if unused else set()
    in_running_layers = [index for index in unused if nodes[index].module in ran]
    for cut, parameters in parameters_by_cut(recording).items():
        if feeds_skipped_layers(recording, cut):
            unused += parameters
    if not unused:
        return []
    whole = _describe(recording, usage, sorted(unused), in_running_layers=in_running_layers)
    if whole.level == WARNING or not in_running_layers:
        return [whole]
    # Spare weights, such as those of a fast path for inference, are not worth a line of the log.
    idle = sorted(set(unused).difference(in_running_layers))
    return [replace(whole, logged=[_describe(recording, usage, idle)] if idle else [])]


def _describe(
    recording: Recording,
    usage: Mapping[int, Status],
    unused: list[int],
    *,
    in_running_layers: Sequence[int] = (),
) -> Problem:
    nodes = recording.nodes
    trainable = sum(nodes[index].requires_grad for index in usage)
    in_idle_layers = sorted(set(unused).difference(in_running_layers))
    message = f"{len(unused):,} of the {trainable:,} trainable parameters"
    message += f" {'were' if len(unused) > 1 else 'was'} not used in this step"
    owners = name_owners(recording, in_idle_layers, usage) if in_idle_layers else []
    if owners:
        first = [_with_weights(recording, each, in_idle_layers) for each in owners[:MAX_LISTED]]
        message += f": {shortened(first + owners[MAX_LISTED:])}"
    if in_running_layers:
        whose = "their layers" if len(in_running_layers) > 1 else "its layer"
        message += f"; and, though {whose} did run, " if owners else f", though {whose} did run: "
        message += shortened([nodes[index].parameter or "" for index in in_running_layers], 2)
    if breaks_ddp := _breaks_ddp(recording, unused):
        message += f". {_BREAKS_DDP}"
    is_module = bool(owners) and owners[0] in recording.modules
    place = Culprit(owners[0] if is_module else nodes[unused[0]].module or "")
    level = WARNING if breaks_ddp else INFO  # LayerDrop looks the same
    return Problem(place, message, level=level, affected=unused)


def _breaks_ddp(recording: Recording, unused: Iterable[int]) -> bool:
    awaited = (recording.nodes[i].parameter not in recording.ignored_by_ddp for i in unused)
    return recording.unused_breaks_ddp and any(awaited)


def _with_weights(recording: Recording, owner: str, unused: list[int]) -> str:
    """Name a layer with its own weights, as in `head (weight, bias)`."""
    names = [recording.nodes[i].name for i in unused if recording.nodes[i].module == owner]
    return f"{owner or 'the model'} ({shortened(names)})" if names else owner or "the model"
