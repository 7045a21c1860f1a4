"""The examples in the docs."""

import re

from tests.support.runs import CHECKOUT


def page(name):
    return (CHECKOUT / name).read_text("utf-8")


def blocks(text, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def section(name, heading):
    """Return the text from a heading to the next one, of any level."""
    return re.search(rf"(?s)## {heading}.*?(?=\n##+ |\Z)", page(name))[0]


def patched(code, *diffs):
    """Apply blocks of `diff`, each of which must fit in exactly one place."""
    for diff in diffs:
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code
