"""Reads a report as a browser would: its elements, tables and the values in its charts."""

import html.parser
from xml.etree import ElementTree

import numpy as np


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._tree = ElementTree.TreeBuilder()
        self.feed(path.read_text("utf-8").strip())
        self.root = self._tree.close()
        self.text = text_of(self.root)

    def handle_starttag(self, tag, attrs):
        self._tree.start(tag, dict(attrs))
        if tag in ("meta", "wbr"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def tables(self, kind):
        return [
            [[text_of(cell) for cell in row] for row in table]
            for table in self.root.iter("table")
            if kind in table.get("class")
        ]

    def titles(self):
        return [text_of(title) for title in self.root.iter("h3")]

    def points(self, title):
        """Returns the last series of points in a chart, read off against its axes."""
        svg = self.root.find(f".//svg[@aria-label='{title}']")
        series = [g for g in svg.iter("g") if "guide" not in g.get("class")][-1]
        if (line := series.find("polyline")) is not None:
            places = [point.split(",") for point in line.get("points").split()]
        else:
            places = [(dot.get("cx"), dot.get("cy")) for dot in series]
        axes = {"x": [], "y": []}
        for tick in svg.findall("text")[:-2]:
            axis = "y" if tick.get("dy") else "x"
            axes[axis].append((float(tick.get(axis)), float(tick.text)))
        return [
            np.polyval(np.polyfit(*np.transpose(ticks), 1), own)
            for ticks, own in zip(axes.values(), np.array(places, float).T, strict=True)
        ]


def text_of(element):
    return "".join(element.itertext()).strip()
