"""The examples in the docs."""

import re

from tests.support.runs import CHECKOUT


def page(name):
    return (CHECKOUT / name).read_text("utf-8")


def blocks(text, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
