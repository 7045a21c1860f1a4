"""Lists the tests that were skipped on every stack, and fails if the machine is not the reason.

Usage: python .ci/skipped.py JUNIT_XML...
"""

import collections
import sys
from xml.etree import ElementTree

# What a machine may lack, in the words of the tests' reasons. CI installs everything else.
MAY_LACK = ("GPU", "this kernel has no")


def main(files):
    ran, reasons = set(), collections.defaultdict(set)
    for case in (each for file in files for each in ElementTree.parse(file).iter("testcase")):
        module, name = case.get("classname"), case.get("name")
        test = f"{module}::{name}" if module else name  # a whole module can be skipped
        if (skip := case.find("skipped")) is None or skip.get("type") == "pytest.xfail":
            ran.update((module, test))
        else:
            reasons[test].add(skip.get("message"))
    never = {test: why for test, why in reasons.items() if test not in ran}
    lost = [test for test, why in never.items() if not any(x in str(why) for x in MAY_LACK)]
    print(f"== Skipped on every stack, for what this machine lacks: {len(never) - len(lost)} tests")
    for test in lost:
        print(f"FAILED {test} ran on no stack: {'; '.join(sorted(never[test]))}")
    if lost:
        sys.exit("In tests/conftest.py, give each of these to a stack that can run it.")


if __name__ == "__main__":
    main(sys.argv[1:])
