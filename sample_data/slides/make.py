"""Write the stand-in slides: `python sample_data/slides/make.py`.

No tissue is in them. A patch is one SIFT descriptor from ../descriptors.h5, averaged down to 32 values, and
none is used twice. Grass and gravel play healthy tissue, and a disc of brick plays a tumour.
"""

from pathlib import Path

import h5py
import numpy as np

HERE = Path(__file__).parent
CASES = 12  # each with two slides
PATCH = 256  # pixels

random = np.random.default_rng(0)
with h5py.File(HERE.parent / "descriptors.h5") as file:
    descriptors = file["descriptors"][:]
    textures = file["labels"].asstr()[:].repeat(np.diff(file["offsets"]))
# SIFT has 4 x 4 cells of 8 directions, and each 2 x 2 of them become one.
descriptors = (
    descriptors.reshape(-1, 2, 2, 2, 2, 8).mean(axis=(2, 4)).reshape(-1, 32).round().astype(np.uint8)
)
tumour = iter(random.permutation(descriptors[textures == "brick"]))
healthy = iter(random.permutation(descriptors[textures != "brick"]))

grid = np.array([(x, y) for y in range(17) for x in range(25)])
lines = ["slide_id,case_id,label"]
for case in range(1, CASES + 1):
    label = "normal" if case % 2 else "tumour"
    for letter in "ab":
        radii = random.uniform((9, 6), (11, 8))
        places = grid[np.linalg.norm((grid - (12, 8)) / radii, axis=1) < 1]
        centre = random.uniform((7, 6), (17, 10))
        in_tumour = (np.linalg.norm(places - centre, axis=1) < 3.6) & (label == "tumour")
        name = f"slide-{case:02}{letter}"
        with h5py.File(HERE / "features" / f"{name}.h5", "w") as file:
            file["features"] = np.array([next(tumour if inside else healthy) for inside in in_tumour])
            file["coords"] = (PATCH * places).astype(np.int32)
        lines.append(f"{name},case-{case:02},{label}")
(HERE / "labels.csv").write_text("\n".join(lines) + "\n")
