"""The benchmarks' inputs and models: python workloads.py FOLDER [--images FOLDER] [--vlfeat SOURCE]

SIFT comes from scikit-image's photographs. With --images, fvcli extract also makes DINOv2 tokens and ResNet
maps of them. With --vlfeat, that library is built from its source for this processor. What is already there
is kept.
"""

import argparse
import itertools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from scipy.ndimage import gaussian_filter
from skimage import color, data, util

from fvcli.encode.options import PRESETS
from fvcli.encode.recipe import Recipe
from fvcli.extract.finding import find_images
from fvcli.extract.sift import describe_level
from fvcli.io.read.files import Files
from fvcli.mixture.file import load_model

PHOTOGRAPHS = [
    "astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel",
    "hubble_deep_field", "immunohistochemistry", "moon", "rocket",
]  # fmt: skip
ROWS = 8_000_000
ITEM_ROWS = 5_000
FIT_ROWS = 200_000
HELD_OUT_ROWS = 100_000
SIFT_MODELS = {
    "sift64": "train.npy -k 256",
    "root": "sift_uint8.h5 -k 256 --root --pca 80 --sample 256000",
    "small": "train.npy -k 8",
    "quarter": "3M.npy -k 64 --sample 100000",
}
IMAGES = 240
# Each network, and how many items its input has. The images are repeated to make them.
NETWORKS = {"dino": ("facebook/dinov2-small", 9600), "resnet": ("microsoft/resnet-50", 2880)}
VLFEAT_FILES = "generic host random mathop mathop_sse2 mathop_avx gmm kmeans kdtree fisher vlad"


def sift_items() -> Iterator[np.ndarray]:
    """Items of neighbouring descriptors, as an image gives them. No descriptor's patch repeats."""
    for turns, mirror, cell, name in itertools.product(range(4), (1, -1), (4, 6, 8), PHOTOGRAPHS):
        image = util.img_as_float32(getattr(data, name)())
        grey = np.rot90(color.rgb2gray(image) if image.ndim == 3 else image, turns)[:, ::mirror]
        grey = gaussian_filter(255 * grey, cell / 6)
        grids = (describe_level(grey[start:, start:], cell=cell, step=4) for start in (0, 2))
        rows = np.concatenate([grid.descriptors for grid in grids])
        # Identical flat patches would let the variance floor, not the fit, decide the likelihood.
        rows = rows[rows.any(axis=1)]
        yield from (rows[at : at + ITEM_ROWS] for at in range(0, len(rows) - ITEM_ROWS + 1, ITEM_ROWS))


def write_packed(path: Path, rows: np.ndarray, item_rows: int) -> None:
    with h5py.File(path, "w") as file:
        file["descriptors"] = rows
        file["offsets"] = np.arange(0, len(rows) + 1, item_rows)


def prepare(folder: Path) -> None:
    """Write every SIFT input, unless a finished set is there."""
    if (folder / "held_out.npy").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    items = list(itertools.islice(sift_items(), ROWS // ITEM_ROWS))
    random = np.random.default_rng(0)
    sift = np.concatenate([items[i] for i in random.permutation(len(items))])
    assert len(sift) == ROWS, f"the photographs gave only {len(sift)} descriptors"
    picked = random.choice(ROWS, FIT_ROWS + HELD_OUT_ROWS, replace=False)
    training = sift[picked[:FIT_ROWS]].astype(np.float32)
    mean = training.mean(axis=0)
    axes = np.linalg.eigh(np.cov(training.T))[1][:, :-65:-1].astype(np.float32)
    reduced = np.concatenate([(part - mean) @ axes / 512 for part in np.split(sift, 100)])
    write_packed(folder / "sift_uint8.h5", sift, ITEM_ROWS)
    write_packed(folder / "sift64.h5", reduced, ITEM_ROWS)
    write_packed(folder / "items_of_200.h5", reduced[:2_000_000], 200)
    write_packed(folder / "items_of_20.h5", reduced[:400_000], 20)
    quarters = sift.reshape(-1, 32)  # of descriptors, as short rows of their own
    np.save(folder / "3M.npy", quarters[:3_000_000])
    np.save(folder / "30M.npy", quarters[:30_000_000])
    for count in (5_000, 50_000):
        with h5py.File(folder / f"{count}_datasets.h5", "w") as file:
            file.update({f"image{i}": reduced[20 * i : 20 * i + 20] for i in range(count)})
        (folder / f"{count // 10}_files").mkdir(exist_ok=True)
        for i in range(count // 10):
            with h5py.File(folder / f"{count // 10}_files" / f"{i}.h5", "w") as file:
                file["features"] = reduced[200 * i : 200 * i + 200]
    np.save(folder / "tiny.npy", reduced[:100])
    np.save(folder / "train.npy", reduced[picked[:FIT_ROWS]])
    np.save(folder / "held_out.npy", reduced[picked[FIT_ROWS:]])


def prepare_network(folder: Path, images: Path, name: str) -> None:
    """NAME.once.h5 has some images, to fit on. NAME.h5 repeats them, to be long enough to time."""
    if (folder / f"{name}.h5").exists():
        return
    network, items = NETWORKS[name]
    found = [path for _, path in find_images(Files(), [str(images)])]
    chosen = found[:: max(len(found) // IMAGES, 1)][:IMAGES]
    fvcli(folder, f"extract --network {network} --size 224 -o {name}.once.h5", *chosen)
    with h5py.File(folder / f"{name}.once.h5") as file:
        rows = file["descriptors"][:]
    item_rows = len(rows) // len(chosen)
    write_packed(folder / f"{name}.h5", np.resize(rows, (items * item_rows, rows.shape[1])), item_rows)


def prepare_model(folder: Path, name: str, arguments: str) -> None:
    """NAME.gmm.h5, and for the peers NAME.PRESET.npz, which holds all that the preset takes from it."""
    path = folder / f"{name}.gmm.h5"
    if not path.exists():
        fvcli(folder, f"fit-gmm {arguments} -o {path.name}")
    model = load_model(Files(), str(path))
    for preset in ("auto", "improved"):
        recipe = Recipe(model, PRESETS[preset])
        arrays = {
            **recipe.mixture.arrays(),
            "temperature": recipe.temperature,
            "mean_share": recipe.mean_share,
        }
        if recipe.mean_share:
            arrays["mean_centre"], arrays["mean_scales"] = recipe.mean_frame
        if model.preprocess.projection is not None:
            arrays["projection"] = model.preprocess.projection.T
        np.savez(folder / f"{name}.{preset}.npz", **arrays)


def build_vlfeat(folder: Path, source: Path) -> None:
    """Debian's build has no AVX, and is half as fast."""
    (folder / "vlfeat").mkdir(exist_ok=True)
    files = [source / "vl" / f"{name}.c" for name in VLFEAT_FILES.split()]
    # Today's GCC rejects its `default(none)` clauses for OpenMP.
    flags = "-O3 -march=native -fopenmp -Dnone=shared -DNDEBUG -w -fPIC -shared"
    subprocess.run(["cc", *flags.split(), *files, "-lm", "-o", folder / "vlfeat" / "libvl.so.1"], check=True)


def fvcli(folder: Path, arguments: str, *paths: str) -> None:
    subprocess.run(["fvcli", *arguments.split(), *paths], cwd=folder, check=True)


def main(folder: Path, images: Path | None, vlfeat: Path | None) -> None:
    prepare(folder)
    for name, arguments in SIFT_MODELS.items():
        prepare_model(folder, name, arguments)
    for name in NETWORKS:
        if images:
            prepare_network(folder, images.resolve(), name)
        if (folder / f"{name}.h5").exists():
            prepare_model(folder, name, f"{name}.once.h5 -k 64")
    if vlfeat:
        build_vlfeat(folder, vlfeat)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--vlfeat", type=Path)
    main(**vars(parser.parse_args()))
