"""Write dense SIFT for a folder of class folders: python dense_sift.py IMAGES OUT.h5

The file has one span of `descriptors` and `keypoints` for each image, with its name and label.
"""

import sys
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from scipy.ndimage import convolve1d, gaussian_filter

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
ORIENTATIONS, CELLS = 8, 4
LEAST_CONTRAST = 0.002  # mean gradient, in an image of 0 to 1, under which a patch counts as flat


def orientation_maps(image: np.ndarray, cell: int) -> np.ndarray:
    """(H, W, 8): the gradient in each direction, averaged over a cell around each pixel."""
    down, across = np.gradient(gaussian_filter(image.astype(np.float32), cell / 6))
    turn = np.arctan2(down, across)[..., None] * np.float32(ORIENTATIONS / (2 * np.pi))
    away = np.abs((turn - np.arange(ORIENTATIONS, dtype=np.float32) + 4) % ORIENTATIONS - 4)
    maps = np.hypot(down, across)[..., None] * np.maximum(1 - away, 0)
    tent = (cell - np.abs(np.arange(1 - cell, cell))) / cell**2
    return convolve1d(convolve1d(maps, tent, axis=0), tent, axis=1)


def describe(maps: np.ndarray, cell: int, step: int, start: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Descriptors (N, 128) as uint8, zero for flat patches, and their (x, y) centres (N, 2)."""
    span = (CELLS - 1) * cell
    top, left = np.meshgrid(*(np.arange(start, size - span, step) for size in maps.shape[:2]), indexing="ij")
    top, left, offsets = top.ravel(), left.ravel(), np.arange(CELLS) * cell
    window = np.exp(-((np.arange(CELLS, dtype=np.float32) - 1.5) ** 2) / 8)
    cells = maps[top[:, None, None] + offsets[:, None], left[:, None, None] + offsets]
    flat = cells.sum(axis=(1, 2, 3)) < LEAST_CONTRAST * CELLS**2
    values = (cells * np.outer(window, window)[..., None]).reshape(len(top), CELLS**2 * ORIENTATIONS)
    for ceiling in (0.2, 255 / 512):  # Lowe's clipping, then what a byte can hold
        values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-12
        np.minimum(values, ceiling, out=values)
    values[flat] = 0
    return (512 * values).astype(np.uint8), np.stack([left, top], axis=1).astype(np.float32) + span / 2


def main(folder: Path, output: Path) -> None:
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        sys.exit(f"{folder} has no images in class folders")
    with h5py.File(output, "w") as file:
        descriptors = file.create_dataset(
            "descriptors", (0, 128), "u1", maxshape=(None, 128), chunks=(1024, 128)
        )
        keypoints = file.create_dataset("keypoints", (0, 2), "f4", maxshape=(None, 2), chunks=(4096, 2))
        offsets = [0]
        for path in paths:
            picture = Image.open(path).convert("L")
            picture.thumbnail((480, 480))
            for cell in (4, 6, 8):
                found = describe(orientation_maps(np.asarray(picture) / 255, cell), cell, step=6)
                for dataset, values in zip((descriptors, keypoints), found, strict=True):
                    end = len(dataset)
                    dataset.resize(end + len(values), axis=0)
                    dataset[end:] = values
            offsets.append(len(descriptors))
        file["offsets"] = offsets
        file["names"] = [path.relative_to(folder).as_posix() for path in paths]
        file["labels"] = [path.parent.name for path in paths]


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
