"""Places a plot's labels so that none covers another, or a point."""

import math
from typing import NamedTuple

Place = tuple[float, float]

_CHARACTER = 8.2  # pixels, as are the next two
_LINE = 14
_DOT = 5
_DISTANCES = (7, 14, 24, 36, 50, 66, 84, 104, 128, 156, 190)
_ANGLES = (135, 160, 110, 315, 340, 290, 180, 0, 90, 270, 205, 20, 60, 240)  # below the curve first; 90 is down
_CROSSING = 60  # what a crossed line costs, in pixels of distance


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def nearest(self, x: float, y: float) -> Place:
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)


def place_labels(points: list[Place], labels: list[str], others: list[Place], frame: tuple[int, ...]) -> list[Box]:
    """Each takes the nearest free place, and the most crowded points choose first. A line leads to it."""
    dots = [_around(place, _DOT) for place in (*points, *others)]
    boxes = dict[int, Box]()
    lines = list[Box]()
    inside = Box(*frame)

    def cost(point: Place, box: Box) -> float:
        is_outside = inside.nearest(*box[:2]) != box[:2] or inside.nearest(*box[2:]) != box[2:]
        covered = is_outside + sum(box.meets(other) for other in (*dots, *boxes.values()))
        if covered:
            return 1e4 * covered
        line = _along(point, box.nearest(*point))
        crossed = sum(any(map(other.meets, line)) for other in (*boxes.values(), *dots))
        return math.dist(point, box.nearest(*point)) + _CROSSING * (crossed + any(map(box.meets, lines)))

    crowding = [sum(math.dist(point, other) < 50 for other in points) for point in points]
    for index in sorted(range(len(points)), key=lambda index: -crowding[index]):
        point = points[index]
        width = _CHARACTER * len(labels[index]) + 2
        choices = [_beside(point, width, distance, angle) for distance in _DISTANCES for angle in _ANGLES]
        boxes[index] = min(choices, key=lambda box: round(cost(point, box)))
        lines += _along(point, boxes[index].nearest(*point))
    return [boxes[index] for index in range(len(points))]


def _around(place: Place, radius: float) -> Box:
    return Box(place[0] - radius, place[1] - radius, place[0] + radius, place[1] + radius)


def _along(start: Place, end: Place) -> list[Box]:
    """A line as small boxes, apart from its ends."""
    steps = int(math.dist(start, end) / 5)
    shares = (step / steps for step in range(2, steps))
    return [_around((start[0] + s * (end[0] - start[0]), start[1] + s * (end[1] - start[1])), 1) for s in shares]


def _beside(point: Place, width: float, distance: float, angle: float) -> Box:
    across = math.cos(math.radians(angle))
    down = math.sin(math.radians(angle))
    side, level = (max(-1, min(1, 3 * part)) for part in (across, down))
    left = round(point[0] + distance * across + (side - 1) * width / 2, 1)
    top = round(point[1] + distance * down + (level - 1) * _LINE / 2, 1)
    return Box(left, top, left + width, top + _LINE)
