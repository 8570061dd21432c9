"""The benchmarks' inputs: dense SIFT from scikit-image's photographs, in several shapes."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from skimage import color, data, util

sys.path.append(str(Path(__file__).parents[1] / "examples" / "images"))
from dense_sift import describe, orientation_maps

PHOTOGRAPHS = [
    "astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel",
    "hubble_deep_field", "immunohistochemistry", "moon", "rocket",
]  # fmt: skip
ROWS, ITEM_ROWS, FIT_ROWS = 8_000_000, 5_000, 200_000


def sift_items() -> Iterator[np.ndarray]:
    """Items of neighbouring descriptors, as an image gives them. No descriptor's patch repeats."""
    for turns, mirror, cell, name in itertools.product(range(4), (1, -1), (4, 6, 8), PHOTOGRAPHS):
        image = util.img_as_float(getattr(data, name)())
        grey = np.rot90(color.rgb2gray(image) if image.ndim == 3 else image, turns)[:, ::mirror]
        maps = orientation_maps(grey, cell)
        rows = np.concatenate([describe(maps, cell, step=4, start=start)[0] for start in (0, 2)])
        # Identical flat patches would let the variance floor, not the fit, decide the likelihood.
        rows = rows[rows.any(axis=1)]
        yield from (rows[at : at + ITEM_ROWS] for at in range(0, len(rows) - ITEM_ROWS + 1, ITEM_ROWS))


def write_packed(path: Path, rows: np.ndarray, item_rows: int) -> None:
    with h5py.File(path, "w") as file:
        file["descriptors"], file["offsets"] = rows, np.arange(0, len(rows) + 1, item_rows)


def prepare(folder: Path) -> None:
    """Write every input, unless a finished set is there."""
    if (folder / "held_out.npy").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    items = list(itertools.islice(sift_items(), ROWS // ITEM_ROWS))
    random = np.random.default_rng(0)
    sift = np.concatenate([items[i] for i in random.permutation(len(items))])
    assert len(sift) == ROWS, f"the photographs gave only {len(sift)} descriptors"
    picked = random.choice(ROWS, FIT_ROWS + 100_000, replace=False)
    training = sift[picked[:FIT_ROWS]].astype(np.float32)
    mean, axes = training.mean(axis=0), np.linalg.eigh(np.cov(training.T))[1][:, :-65:-1].astype(np.float32)
    reduced = np.concatenate([(part - mean) @ axes / 512 for part in np.split(sift, 100)])
    write_packed(folder / "sift_uint8.h5", sift, ITEM_ROWS)
    write_packed(folder / "sift64.h5", reduced, ITEM_ROWS)
    write_packed(folder / "short_items.h5", reduced[:2_000_000], 200)
    # Six SIFT descriptors from one item, side by side, have a transformer token's width and type.
    wide = sift.reshape(-1, ITEM_ROWS, 128)[:, : 6 * 800].reshape(-1, 6, 800, 128).swapaxes(1, 2)
    write_packed(folder / "wide.h5", (wide.reshape(-1, 768) / np.float32(512)).astype(np.float16), 800)
    for millions in (10, 100):  # a quarter of each descriptor, and the four quarters over and over
        quarters = np.lib.format.open_memmap(
            folder / f"{millions}M.npy", "w+", np.uint8, (millions * 10**6, 32)
        )
        for i, part in enumerate(np.split(quarters, millions // 2)):
            part[:] = sift.reshape(4, -1, 4, 32)[i % 4, :, i // 4 % 4]
    for count in (10_000, 100_000):
        with h5py.File(folder / f"{count}_datasets.h5", "w") as file:
            file.update({f"image{i}": reduced[20 * i : 20 * i + 20] for i in range(count)})
        (folder / f"{count // 10}_files").mkdir(exist_ok=True)
        for i in range(count // 10):
            with h5py.File(folder / f"{count // 10}_files" / f"{i}.h5", "w") as file:
                file["features"] = reduced[200 * i : 200 * i + 200]
    np.save(folder / "tiny.npy", reduced[:100])
    np.save(folder / "train.npy", reduced[picked[:FIT_ROWS]])
    np.save(folder / "held_out.npy", reduced[picked[FIT_ROWS:]])


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
