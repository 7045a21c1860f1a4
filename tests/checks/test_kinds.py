"""The kinds that can be accepted are those that the code gives and the docs describe."""

import ast
import re

from fairseq_graphlog._data.findings import KINDS
from fairseq_graphlog._passes.leaks import search
from tests.support import docs
from tests.support.runs import CHECKOUT

# Where each function that makes a finding takes its kind.
POSITIONS = {
    "Finding": 0,
    "diagnosis": 1,
    "merge_op_problems": 1,
    "merge_gradient_problems": 1,
    "merge_step_problems": 1,
}


def kinds_in(tree):
    constants = {
        each.targets[0].id: each.value.value
        for each in tree.body
        if isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant)
    }
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in POSITIONS:
            kind = call.args[POSITIONS[call.func.id]]
            if isinstance(kind, ast.Constant):
                yield kind.value
            elif isinstance(kind, ast.Name) and kind.id in constants:
                yield constants[kind.id]


def test_the_code_gives_just_these_kinds():
    files = (CHECKOUT / "fairseq_graphlog").rglob("*.py")
    given = {kind for file in files for kind in kinds_in(ast.parse(file.read_text("utf-8")))}
    assert {*given, *search._KINDS} == set(KINDS)


def test_each_kind_has_a_heading():
    headings = re.findall(r"(?m)^## `.*", docs.page("docs/findings.md"))
    assert sorted(re.findall(r"`(.+?)`", "".join(headings))) == sorted(KINDS)
