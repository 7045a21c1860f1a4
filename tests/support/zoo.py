"""Tiny real fairseq runs, one for each way in which a task, model or criterion is built."""

import json
from pathlib import Path

_ZOO = json.loads(Path(__file__).with_name("zoo.json").read_text())
NAMES = list(_ZOO["runs"])


def trains_on(name, stack):
    return stack in _ZOO["runs"][name]["stacks"].split()


def is_hydra(name):
    return "{hydra_train}" in _ZOO["runs"][name]["args"]


def arguments(name, data):
    text = _ZOO["runs"][name]["args"].format(data="{data}", **_ZOO["parts"])
    return [word.replace("{data}", str(data)) for word in text.split()]
