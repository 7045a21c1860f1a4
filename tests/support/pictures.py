"""Reads a picture as Graphviz lays it out."""

import html
import json
import re
import shutil
import subprocess

import pytest

from fairseq_graphlog._reports import files

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


class Picture:
    """Boxes go by their titles. A frame's title is in `frames`, and not in `boxes`."""

    def __init__(self, graph, depth=None, module=None):
        source = files.content(graph._data, "dot", depth, module)
        done = subprocess.run(["dot", "-Tjson0"], input=source, capture_output=True, check=True)
        drawn = json.loads(done.stdout)
        self.caption = " ".join(_lines(drawn.get("label", "")))
        self.width, self.height = map(float, drawn["bb"].split(",")[2:])
        self._nodes = {each["_gvid"]: each for each in drawn["objects"] if "pos" in each}
        self._edges = [each for each in drawn.get("edges", ()) if each.get("style") != "invis"]
        for edge in self._edges:
            if edge.get("dir") == "back":
                edge["tail"], edge["head"] = edge["head"], edge["tail"]
        titles = {number: _lines(node["label"])[0] for number, node in self._nodes.items()}
        self.frames = [t for n, t in titles.items() if self._nodes[n]["shape"] == "plain"]
        self.boxes = [t for n, t in titles.items() if self._nodes[n]["shape"] != "plain"]
        self.arrows = sorted((titles[edge["tail"]], titles[edge["head"]]) for edge in self._edges)

    def details(self, title):
        return " | ".join(_lines(self._node(title)["label"])[1:])

    def fill(self, title):
        return self._node(title)["fillcolor"]

    def upstream(self, title):
        reached = [self._node(title)["_gvid"]]
        for number in reached:
            reached += {e["tail"] for e in self._edges if e["head"] == number} - set(reached)
        return {_lines(self._nodes[number]["label"])[0] for number in reached[1:]}

    def crossed_titles(self):
        spots = [spot for edge in self._edges for spot in _along(edge["pos"])]
        crossed = []
        for node in self._nodes.values():
            centre = complex(*map(float, node["pos"].split(",")))
            reach = 36 * float(node["width"]) - 2, 36 * float(node["height"]) - 2
            offsets = (spot - centre for spot in spots if node["shape"] == "plain")
            if any(abs(each.real) < reach[0] and abs(each.imag) < reach[1] for each in offsets):
                crossed.append(_lines(node["label"])[0])
        return crossed

    def _node(self, title):
        return next(each for each in self._nodes.values() if _lines(each["label"])[0] == title)


def page_data(path):
    return json.loads(re.search('application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def _lines(label):
    lines = (html.unescape(re.sub("<.*?>", "", line)) for line in re.split("<br.*?>", label))
    return [line.strip() for line in lines if line.strip()]


def _along(spline):
    points = [
        complex(*map(float, each.split(","))) for each in spline.split() if each[0] not in "es"
    ]
    for start in range(0, len(points) - 1, 3):
        a, b, c, d = points[start : start + 4]
        for t in (step / 30 for step in range(31)):
            yield (1 - t) ** 3 * a + 3 * (1 - t) * t * ((1 - t) * b + t * c) + t**3 * d
