"""Which way an array's axes run.

The rule: as --layout says; otherwise rows are descriptors, or in MATLAB columns are. Evidence turns a matrix
the other way: its keypoints, and in MATLAB, where both ways are common, also its labels, the other items, or
the model. Two cases have no usual way, and without evidence the error names --layout: square `descriptors`
beside keypoints, which hloc stores as (D, N) and others as (N, D); and a MATLAB matrix that would have fewer
descriptors than dimensions.
"""

from __future__ import annotations

from collections import Counter

from fvcli.errors import FvError, UsageError
from fvcli.io.read.discover import Address, Found
from fvcli.io.read.items import POINT_VALUES
from fvcli.io.read.view import View

USUAL = {1: "N", 2: "ND", 3: "BND"}
USUAL_IN_MATLAB = {2: "DN", 3: "DNB"}


def check_layout(layout: str) -> str:
    layout = layout.upper()
    row_axes = "".join(sorted(set(layout) - set("BD")))
    if len(set(layout)) < len(layout) or row_axes not in ("", "N", "HW") or not layout:
        remedy = "Use B for items, N or H and W for rows, and D for values: ND, DN, BDHW, BD..."
        raise UsageError(f"--layout {layout} does not name the axes", remedy)
    return layout


def possible_layouts(found: Found, stated: str | None, fixed_axes: bool) -> tuple[str, ...]:
    """What the array and its companions leave possible: one layout, or the two of a matrix."""
    shape = found.stored.shape
    many = "offsets" in found.beside or stated == "BD" or (len(shape) > 2 and not found.matlab)
    if not found.stored.size and not many:  # an item with no descriptors comes in any shape
        return ("N",)
    usual = stated or (USUAL_IN_MATLAB if found.matlab else USUAL).get(len(shape))
    if usual is None:
        remedy = "Name the axes with --layout, such as BDHW or BHWD." if shape else "Save a 2-D array."
        raise FvError(f"its shape is {shape}", remedy)
    if len(usual) != len(shape):
        raise FvError(f"its shape is {shape}, which --layout {usual} does not fit", "Name every axis.")
    if stated or fixed_axes or many or len(shape) != 2:
        return (usual,)
    both = (usual, usual[::-1])
    counts = _counts_of_rows(found)
    fitting = tuple(layout for layout in both if shape[layout.index("N")] in counts)
    if found.matlab:
        return fitting or both
    if Address.of(found.stored).variable != "descriptors" or not counts or found.stored.size == 1:
        return fitting[:1] or (usual,)
    if not fitting:
        raise FvError(
            f"its shape {shape} does not fit {found.beside.get('items') or found.beside['points']}",
            "Give --layout.",
        )
    return fitting


def _counts_of_rows(found: Found) -> set[int]:
    """How many rows its companions could describe."""
    points = found.beside.get("points")
    shape = points.shape if points and len(points.shape) == 2 else ()
    if bags := found.beside.get("items"):
        return {bags.size}
    if not found.matlab:
        return set(shape[:1])
    counts = {count for count, values in zip(shape, shape[::-1], strict=True) if values in POINT_VALUES}
    labels = found.beside.get("labels")
    return counts | ({labels.size} - {1} if labels else set())


def settle(everything: list[Found]) -> FvError | None:
    """Put first, in each matrix that could run either way, the layout that the others show.

    Returns the error to raise if they show none, and no model does later.
    """
    filled = [found for found in everything if found.stored.size]
    unsettled = [found for found in filled if len(found.layouts) == 2]
    if not unsettled:
        return None
    settled = [View(found.stored, found.layouts[0]) for found in filled if len(found.layouts) == 1]

    def agreement(layout: str) -> int:
        """The most arrays that would share one dimension."""
        views = [*settled, *(View(found.stored, layout) for found in unsettled)]
        return max(Counter(view.length("D") for view in views).values())

    scores = {layout: agreement(layout) for layout in unsettled[0].layouts}
    best = [layout for layout, score in scores.items() if score == max(scores.values())]
    # A square has the same dimension either way, so it follows the arrays whose keypoints showed theirs.
    shown = {found.layouts[0] for found in filled if len(found.layouts) == 1 and "points" in found.beside}
    best = [layout for layout in best if layout in shown] or best
    for found in unsettled:
        found.layouts = (best[0], best[0][::-1])

    first = unsettled[0]
    rows = [View(found.stored, best[0]).rows for found in unsettled]
    dims = View(first.stored, best[0]).length("D")
    if len(best) == 1:
        # A table and its labels also agree along one axis, but that way they have few rows even together.
        in_doubt = first.matlab and not settled and dims > sum(rows)
    else:
        in_doubt = not first.matlab or dims > max(rows)
    cause = f"{first.place}: its shape is {first.stored.shape}, and nothing shows which axis is which"
    remedy = "Give --layout DN if each column is a descriptor, as in hloc and VLFeat, or else --layout ND."
    return FvError(cause, remedy) if in_doubt else None
