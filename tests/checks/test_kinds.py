"""The kinds that can be accepted are those that the code gives and the docs describe."""

import re
import subprocess
import sys

from fairseq_graphlog._checks import CHECKS
from fairseq_graphlog._data.findings import KINDS, SUBJECTS
from tests.support import docs
from tests.support.runs import CHECKOUT


def test_each_kind_has_a_heading():
    headings = re.findall(r"(?m)^### `.*", docs.page("docs/reference/findings.md"))
    assert sorted(re.findall(r"`(.+?)`", "".join(headings))) == sorted(KINDS)


def test_a_kind_has_one_check_in_a_subject_and_a_subject_has_some():
    assert len({(each.kind, each.subject) for each in CHECKS}) == len(CHECKS)
    assert {each.subject for each in CHECKS} == {*SUBJECTS, None}


def test_a_kind_that_no_check_registers_is_given_by_other_code():
    package = CHECKOUT / "fairseq_graphlog"
    files = [each for each in package.rglob("*.py") if each != package / "_data/findings.py"]
    code = "".join(each.read_text("utf-8") for each in files)
    assert [kind for kind in KINDS if f'"{kind}"' not in code] == []


def test_all_kinds_are_known_wherever_one_is_parsed_and_without_torch():
    script = f"""if True:
        import sys
        from fairseq_graphlog._data.findings import KINDS
        from fairseq_graphlog._training.ignores import parse_ignores
        assert parse_ignores("no-gradient")
        assert KINDS == {KINDS!r} and "torch" not in sys.modules, KINDS
    """
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)
