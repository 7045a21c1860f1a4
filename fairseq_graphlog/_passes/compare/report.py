"""Does the work of `compare`: the candidate's graph, with the finding and the differences."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any, Collection, Iterator

from ..._checks.problems import Culprit, diagnosis
from ..._data.findings import INFO, Coverage, Diagnosis, checked, not_checked
from ..._data.graph import GraphData, format_shape
from ..._data.messages import listed
from ..._data.metrics import DIFFERENCE
from ..._data.recording import Recording
from ..._log import logger
from ..._session import graph_of
from ..numerics import same_ops
from ..sandbox import Runner
from .comparison import Comparison, Output
from .explanation import Explanation, by, explain
from .judgement import Judgement, Randomness, find_randomness, judge
from .samples import Subject

DIFFERS = "differs"


def compare_calls(reference: Runner, candidate: Runner, tolerance: Any) -> GraphData:
    """Compare two calls. Raises `ModelRaised` if either model does."""
    if tolerance is not None:
        if isinstance(tolerance, bool) or not hasattr(tolerance, "__float__"):
            raise TypeError(f"tolerance must be a number, not {type(tolerance).__name__}")
        if not 0 <= (tolerance := float(tolerance)) < math.inf:
            raise ValueError(f"tolerance must be a relative difference from 0 up, not {tolerance}")
    given = Comparison(Subject(reference), Subject(candidate), tolerance)
    coverage = [*_coverage(given)]
    if not given.compared and not given.differs:
        logger.warning("%s", coverage[0].line)
    random = find_randomness(given)
    if random and given.differs:
        recording = given.candidate.result.recording
        return graph_of(recording, [_random_diagnosis(recording, given, random)], coverage)
    for each in random:
        why = f"{_randomness(each, explain(each.comparison))}; both drew the same ones here"
        coverage.append(not_checked("other random numbers", why))
    judgement = judge(given)
    differences = judgement.decisive.module_differences()
    recording = given.recording if judgement.decisive is given else given.candidate.result.recording
    found = [] if judgement.explanation is None else [_diagnosis(recording, judgement)]
    return graph_of(
        _with_differences(recording, differences), found, [*coverage, *judgement.coverage]
    )


def _coverage(given: Comparison) -> Iterator[Coverage]:
    if not (given.candidate_shapes and given.reference_shapes):
        model = "reference" if given.candidate_shapes else "candidate"
        yield not_checked("the outputs", f"nothing corresponds: the {model} returned no tensor")
        return
    if compared := [each for each in given.compared if each not in given.tipped]:
        results = []
        if sizes := [each.difference for each in compared if not each.is_exact]:
            basis = "as given" if given.is_strict else f"for {given.precision.name}"
            limit = f"the tolerance is {given.tolerance:g}, {basis}"
            results.append(f"the relative difference is {max(sizes):.2g}; {limit}")
        if exact := [each for each in compared if each.is_exact]:
            results.append(f"the integers and booleans differ in {_unequal(exact)}")
        pairs = listed([_pair(given, each) for each in compared], 3)
        yield checked(pairs, f"in eval mode {'; '.join(results)}")
    yield from _left_out(given)
    own = given.candidate_shapes.keys() - {each.name for each in given.outputs}
    theirs = given.reference_shapes.keys() - {each.reference for each in given.outputs}
    for model, names in (("candidate", own), ("reference", theirs)):
        if names and not given.has_other_shape:
            left = listed([f"`{name}`" for name in sorted(names)], 3)
            yield not_checked(f"the {model}'s {left}", "the other returns nothing that corresponds")


def _left_out(given: Comparison) -> Iterator[Coverage]:
    """Say which parts of the paired outputs prove nothing, in one line for each reason."""
    parts = collections.defaultdict(list)
    for each in given.outputs:
        name, found = _name(each.name, given.candidate_shapes), each.measure
        if each in given.tipped:
            why = "rounding in the scores behind them may have tipped those that differ"
            parts[why].append(f"{_unequal([each])} of {name}")
        masked = found.refilled if each.is_compared else found.masked
        for count, why in (
            (found.undefined, "NaN or infinite in both models"),
            (masked, "both models seem to mask them"),
        ):
            if count:
                parts[why].append(f"{count:,} of {each.size:,} elements of {name}")
    return (not_checked(listed(names, 3), why) for why, names in parts.items())


def _unequal(outputs: list[Output]) -> str:
    count = sum(round(each.difference * each.size) for each in outputs)
    return f"{count:,} of {sum(each.size for each in outputs):,} elements"


def _pair(given: Comparison, output: Output) -> str:
    text = _name(output.name, given.candidate_shapes)
    if output.reference != output.name and len(given.reference_shapes) > 1:
        text += f" against `{output.reference}`"
    return f"{text} in another layout" if output.is_rearranged else text


def _name(output: str, outputs: Collection[str]) -> str:
    return f"`{output}`" if len(outputs) > 1 else "the output"


def _diagnosis(recording: Recording, judgement: Judgement) -> Diagnosis:
    comparison, found = judgement.decisive, judgement.explanation
    assert found is not None
    opening = _headline(comparison)
    if comparison is not judgement.given:
        opening = f"with both in float32, {opening}"
    if judgement.is_rounding:
        why = "In float32 they agree" if judgement.agrees_in_float32 else "No op adds much to that"
        message = f"{opening}. {why}, so rounding errors have added up"
        return diagnosis(recording, DIFFERS, Culprit(""), message=message, level=INFO)
    sentences = [f"{opening}, {found.where}", *found.details]
    if judgement.agrees_in_float32:
        sentences.append(f"In float32 they agree, so {comparison.precision.name} is the cause")
    causes = _causes(recording, comparison, found)
    message = " ".join(x if x.endswith("?") else f"{x}." for x in sentences).rstrip(".")
    return diagnosis(
        recording, DIFFERS, found.place, message=message, causes=causes, affected=found.weights
    )


def _headline(comparison: Comparison) -> str:
    shapes = comparison.candidate_shapes, comparison.reference_shapes
    worst = comparison.worst
    name = _name(worst.name, shapes[0])
    if not worst.size:
        own, theirs = format_shape(shapes[0][worst.name]), format_shape(shapes[1][worst.reference])
        return f"{name} has the shape {own}, but the reference's {theirs}. It differs"
    if worst.is_exact:
        return f"{name} differs from the reference's in {_unequal([worst])}"
    unit = " (relative RMS)" if math.isfinite(worst.difference) else ""
    return f"{name} differs from the reference's {by(worst.difference)}{unit}"


def _random_diagnosis(
    recording: Recording, given: Comparison, random: list[Randomness]
) -> Diagnosis:
    explained = [explain(each.comparison) for each in random]
    sentences = ", and ".join(map(_randomness, random, explained))
    advice = (
        "Make it deterministic, as with `training=self.training` for dropout, and compare again"
    )
    message = f"the outputs differ, but {sentences}. {advice}"
    if random[-1].is_reference:
        return diagnosis(recording, DIFFERS, Culprit(""), message=message)
    causes = _causes(recording, random[-1].comparison, explained[-1])
    return diagnosis(recording, DIFFERS, explained[-1].place, message=message, causes=causes)


def _randomness(random: Randomness, found: Explanation) -> str:
    model = "reference" if random.is_reference else "candidate"
    where = f", first at {found.place.text}" if found.op is not None else ""
    return f"the {model} is random even in eval mode{where}"


def _causes(recording: Recording, comparison: Comparison, found: Explanation) -> list[int]:
    """Return the op to blame as a node of another pass's recording, if that has it."""
    same = same_ops(comparison.recording.nodes, recording.nodes)
    return [same[found.op]] if found.op in same else []


def _with_differences(recording: Recording, differences: dict[str, float]) -> Recording:
    modules = dict(recording.modules)
    for name in differences.keys() & modules.keys():
        measured = {**modules[name].metrics, DIFFERENCE.name: differences[name]}
        modules[name] = dataclasses.replace(modules[name], metrics=measured)
    metrics = {**recording.metrics, DIFFERENCE.name: DIFFERENCE}
    return dataclasses.replace(recording, modules=modules, metrics=metrics)
