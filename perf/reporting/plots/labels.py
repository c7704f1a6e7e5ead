"""Puts labels beside points, where they cover nothing. Positions are in pixels."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from perf.reporting.plots import style

POINT = style.DPI / 72  # In pixels.
DISTANCES = POINT * np.array([7, 16, 27, 38, 49, 60])  # Any further, and the eye loses the line.
# Preferred first: under a rising roof, the room is down to the right and up to the left.
ANGLES = np.radians([-45, 135, 0, 180, -85, 95, -90, 90, -20, 160, -65, 115, -95, 85, -135, 45])
SAME_SPOT = 8 * POINT  # Dots this close look like one.
CLEARANCE = 3 * POINT  # Around a label: a marker's radius, and a little air.
SAMPLES = 30  # A line to a label is tested at this many points, closer than CLEARANCE.


class Labels:
    """The labels of one plot. The axes' limits and position must be final before it is made."""

    def __init__(self, axes: Axes, dots: np.ndarray, obstacles: np.ndarray) -> None:
        """No line crosses one of `dots`, and no label covers one of `obstacles`.

        Both have an x and a y in each row.
        """
        self.axes, self.dots, self.obstacles = axes, dots, obstacles
        self.boxes: list[Bbox] = []

    def add(self, text: str, point: np.ndarray, colour: str) -> bool:
        """Put a label in the free place nearest to `point`, and say whether there was one."""
        label = self.axes.text(0, 0, text, color=colour, fontsize=style.FONT - 1)
        label.set(ha="center", va="center")
        to_data = self.axes.transData.inverted().transform
        for end, box in _places(point, np.array(label.get_window_extent().size)):
            line = np.linspace(point, end, SAMPLES)
            if self._is_free(box.padded(CLEARANCE), line) and not self._crosses_a_dot(line):
                label.set_position(tuple(to_data((box.p0 + box.p1) / 2)))
                self.axes.plot(*to_data([point, end]).T, color=colour, linewidth=0.4, zorder=1)
                self.boxes.append(box)
                self.obstacles = np.concatenate([self.obstacles, line])
                return True
        label.remove()
        return False

    def _is_free(self, box: Bbox, line: np.ndarray) -> bool:
        return (
            self.axes.bbox.count_contains(box.corners()) == 4
            and not box.count_contains(self.obstacles)
            and not box.count_overlaps(self.boxes)
            and not any(other.count_contains(line) for other in self.boxes)
        )

    def _crosses_a_dot(self, line: np.ndarray) -> bool:
        """Say whether a line passes another dot, to which its label would then seem to belong."""
        others = self.dots[np.linalg.norm(self.dots - line[0], axis=1) >= SAME_SPOT]
        return bool((np.linalg.norm(others[:, None] - line, axis=2) < CLEARANCE).any())


def _places(point: np.ndarray, size: np.ndarray) -> Iterator[tuple[np.ndarray, Bbox]]:
    """Yield each place where a line from the point might end, with the box of its label."""
    for distance in DISTANCES:
        for angle in ANGLES:
            direction = np.array([np.cos(angle), np.sin(angle)])
            end = point + distance * direction
            centre = end + np.sign(direction.round(2)) * size / 2
            yield end, Bbox([centre - size / 2, centre + size / 2])
