"""Make the sample data from scikit-image's textures: python sample_data/make.py"""

import itertools
import sys
from pathlib import Path

import h5py
import numpy as np
from skimage import data

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "examples" / "images"))
from dense_sift import describe, orientation_maps  # noqa: E402

TILE, ACROSS, CELL, STEP = 85, 6, 4, 6

names, labels, descriptors, keypoints = [], [], [], []
for (half, split), texture in itertools.product(enumerate(["train", "test"]), ["brick", "grass", "gravel"]):
    image = getattr(data, texture)() / 255
    for i in range(ACROSS**2 // 2):
        top, left = (TILE * place for place in divmod(i + half * ACROSS**2 // 2, ACROSS))
        values, points = describe(
            orientation_maps(image[top : top + TILE, left : left + TILE], CELL), CELL, STEP
        )
        names.append(f"{split}/{texture}-{i}")
        labels.append(texture)
        descriptors.append(values)
        keypoints.append(points)

with h5py.File(HERE / "descriptors.h5", "w") as file:
    file.create_dataset(
        "descriptors", data=np.concatenate(descriptors), chunks=(1024, 128), compression="gzip"
    )
    file.create_dataset("keypoints", data=np.concatenate(keypoints), compression="gzip")
    file["offsets"] = np.cumsum([0, *map(len, descriptors)])
    file["names"], file["labels"] = names, labels
np.save(HERE / "brick.npy", descriptors[names.index("test/brick-0")])
