"""The examples in the docs."""

import re

from tests.support.runs import CHECKOUT


def page(name):
    return (CHECKOUT / name).read_text("utf-8")


def blocks(text, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def section(name, heading):
    return re.search(rf"(?s)## {heading}.*?(?=\n## )", page(name))[0]
