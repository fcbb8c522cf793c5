"""A release's loss against file size, as SVG. The same files give the same bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ggufsmith.display import size_text
from ggufsmith.publishing.labels import place_labels
from ggufsmith.publishing.report import FileReport
from ggufsmith.runtime.evaluation.agreement import Agreement

_WIDTH = 860
_HEIGHT = 540
_LEFT, _TOP, _RIGHT, _BOTTOM = _FRAME = 80, 40, 820, 480
_BLUE = "#1d4ed8"
_GREY = "#9ca3af"


class _Point(NamedTuple):
    size: int
    loss: float
    baseline: float | None
    label: str


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, from `least` at the pixel `start` to `most` at `end`."""

    least: float
    most: float
    start: int
    end: int

    @staticmethod
    def around(values: list[float], margin: float, start: int, end: int) -> "_Axis":
        room = max(max(values) / min(values), 1 + 10 * margin) ** 0.08 * (1 + margin)
        return _Axis(min(values) / room, max(values) * room, start, end)

    def __call__(self, value: float) -> float:
        share = math.log(value / self.least) / math.log(self.most / self.least)
        return round(self.start + (self.end - self.start) * share, 1)

    def ticks(self) -> list[float]:
        """The coarsest round numbers that give four."""
        powers = range(math.floor(math.log10(self.least)), math.ceil(math.log10(self.most)))
        for leads in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 7), *([i / 10 for i in range(10, 100, s)] for s in (2, 1))):
            found = [lead * 10.0**power for power in powers for lead in leads]
            if len(found := [tick for tick in found if self.least <= tick <= self.most]) >= 4:
                break
        return found[:: max(1, len(found) // 6)]


def plot_svg(files: list[FileReport]) -> str:
    """The files come smallest first, and at least one loses something."""
    points = [_Point(f.bytes, f.quality.loss, f.baseline, f.preset) for f in files if f.quality and f.quality.loss > 0]
    baselines = [point for point in points if point.baseline and point.baseline > 0]
    losses = [point.loss for point in points] + [point.baseline for point in baselines if point.baseline]
    x = _Axis.around([point.size for point in points], 0.03, _LEFT, _RIGHT)
    y = _Axis.around(losses, 0.2, _BOTTOM, _TOP)
    is_pooled = any(isinstance(file.quality, Agreement) for file in files)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', *_grid(x, y, is_pooled)]
    line = " ".join(f"{x(point.size)},{y(point.loss)}" for point in _frontier(points))
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_BLUE}" stroke-opacity="0.3" stroke-width="2"/>')
    hollow = [(x(point.size), y(point.baseline)) for point in baselines if point.baseline]
    solid = [(x(point.size), y(point.loss)) for point in points]
    parts += [_dot(*place, is_solid=False) for place in hollow]
    boxes = place_labels(solid, [point.label for point in points], hollow, _FRAME)
    for point, place, box in zip(points, solid, boxes, strict=True):
        parts.append(_line(*place, *box.nearest(*place), "#6b7280"))
        parts.append(_text(box.left + 1, box.bottom - 3, point.label, "start"))
    parts += [_dot(*place, is_solid=True) for place in solid]
    if baselines:
        parts += [_dot(_LEFT + 6, 20, True), _text(_LEFT + 16, 24, "These files", "start")]
        parts += [_dot(_LEFT + 116, 20, False), _text(_LEFT + 126, 24, "The same presets at the fast effort", "start")]
    frame = f'width="{_WIDTH}" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _frontier(points: list[_Point]) -> list[_Point]:
    """Those that no smaller file beats."""
    return [p for p in points if not any(other.size < p.size and other.loss <= p.loss for other in points)]


def _grid(x: _Axis, y: _Axis, is_pooled: bool) -> Iterator[str]:
    for loss in y.ticks():
        yield _line(_LEFT, y(loss), _RIGHT, y(loss), "#e5e7eb")
        yield _text(_LEFT - 8, y(loss) + 4, f"{loss:g}", "end")
    for size in x.ticks():
        yield _line(x(size), _TOP, x(size), _BOTTOM, "#e5e7eb")
        yield _text(x(size), _BOTTOM + 18, size_text(round(size)))
    label = _text(0, 0, f"{'1 - cosine similarity' if is_pooled else 'KL divergence'} (lower is better)")
    yield f'<g transform="translate(18 {(_TOP + _BOTTOM) // 2}) rotate(-90)">{label}</g>'
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 16, "File size")


def _dot(x: float, y: float, is_solid: bool) -> str:
    fill, stroke = (_BLUE, _BLUE) if is_solid else ("white", _GREY)
    return f'<circle cx="{x:g}" cy="{y:g}" r="3.5" fill="{fill}" stroke="{stroke}"/>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1:g}" y1="{y1:g}" x2="{x2:g}" y2="{y2:g}" stroke="{colour}" stroke-width="0.8"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'
