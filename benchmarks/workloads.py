"""The benchmarks' inputs and models: python workloads.py FOLDER [--images FOLDER] [--vlfeat SOURCE]

SIFT comes from scikit-image's photographs. With --images, fvcli extract also describes those, as dense SIFT,
DINOv2 tokens and ResNet maps. With --vlfeat, that library is built from its source for this processor. What
is already there is kept, so descriptors made earlier can be linked in as images.h5, dino.once.h5 and
resnet.once.h5.
"""

import argparse
import itertools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from plain_sift import describe_level
from scipy.ndimage import gaussian_filter
from skimage import color, data, util

from fvcli.backends import choose_backend
from fvcli.batch import Rows
from fvcli.encode.options import PRESETS
from fvcli.encode.recipe import Recipe
from fvcli.extract.finding import find_images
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
    "root": "train_uint8.npy -k 256 --root --pca 80",
    "small": "train.npy -k 8",
    "quarter": "quarters.npy -k 64",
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


def read_rows(path: Path, count: int | None = None) -> np.ndarray:
    with h5py.File(path) as file:
        return file["descriptors"][:count]


def prepare_sift(folder: Path, size: float) -> None:
    """Write the SIFT inputs, unless a finished set is there."""
    if (folder / "held_out.npy").exists():
        return
    count = round(ROWS * size / ITEM_ROWS)
    items = list(itertools.islice(sift_items(), count))
    assert len(items) == count, f"the photographs gave only {len(items)} items"
    random = np.random.default_rng(0)
    sift = np.concatenate([items[i] for i in random.permutation(count)])
    picked = random.choice(len(sift), min(FIT_ROWS + HELD_OUT_ROWS, len(sift)), replace=False)
    training, held_out = np.split(picked, [len(picked) * FIT_ROWS // (FIT_ROWS + HELD_OUT_ROWS)])
    mean = sift[training].mean(axis=0, dtype=np.float32)
    axes = np.linalg.eigh(np.cov(sift[training].T))[1][:, :-65:-1].astype(np.float32)
    reduced = np.concatenate([(part - mean) @ axes / 512 for part in np.split(sift, count)])
    write_packed(folder / "sift_uint8.h5", sift, ITEM_ROWS)
    write_packed(folder / "sift64.h5", reduced, ITEM_ROWS)
    write_packed(folder / "items_of_200.h5", reduced[: len(sift) // 4], 200)
    write_packed(folder / "items_of_20.h5", reduced[: len(sift) // 20], 20)
    np.save(folder / "tiny.npy", reduced[:100])
    np.save(folder / "train_uint8.npy", sift[training])
    np.save(folder / "quarters.npy", sift[training, 32:64])
    np.save(folder / "train.npy", reduced[training])
    np.save(folder / "held_out.npy", reduced[held_out])


def prepare_reduced(folder: Path) -> None:
    """The bytes after the root and the PCA of their model, and that model's mixture alone."""
    if (folder / "sift80.gmm.npz").exists():
        return
    model = load_model(Files(), str(folder / "root.gmm.h5"))
    rows = choose_backend().prepare(model.preprocess, Rows(read_rows(folder / "sift_uint8.h5")))
    write_packed(folder / "sift80.h5", rows.values, ITEM_ROWS)
    np.savez(folder / "sift80.gmm.npz", **model.mixture.arrays())


def prepare_scale(folder: Path) -> None:
    """Many datasets, many files and many rows, each in two sizes."""
    if (folder / "30M.npy").exists():
        return
    reduced = np.resize(read_rows(folder / "sift64.h5", 1_000_000), (1_000_000, 64))
    for count in (5_000, 50_000):
        with h5py.File(folder / f"{count}_datasets.h5", "w") as file:
            file.update({f"image{i}": reduced[20 * i : 20 * i + 20] for i in range(count)})
        (folder / f"{count // 10}_files").mkdir(exist_ok=True)
        for i in range(count // 10):
            with h5py.File(folder / f"{count // 10}_files" / f"{i}.h5", "w") as file:
                file["features"] = reduced[200 * i : 200 * i + 200]
    quarters = read_rows(folder / "sift_uint8.h5").reshape(-1, 32)  # as short rows of their own
    for millions in (3, 30):
        np.save(folder / f"{millions}M.npy", np.resize(quarters, (millions * 1_000_000, 32)))


def describe(folder: Path, images: Path) -> None:
    """Dense SIFT of all the images, and each network's descriptors of some."""
    found = [image.path for image in find_images(Files(), [str(images)])]
    some = found[:: max(len(found) // IMAGES, 1)][:IMAGES]
    if not (folder / "images.h5").exists():
        run(folder, "fvcli extract -o images.h5", str(images))
    for name, (network, _) in NETWORKS.items():
        if not (folder / f"{name}.once.h5").exists():
            run(folder, f"fvcli extract --network {network} --size 224 -o {name}.once.h5", *some)


def prepare_network(folder: Path, name: str, size: float) -> None:
    """NAME.h5 repeats the images of NAME.once.h5, to be long enough to time."""
    if (folder / f"{name}.h5").exists():
        return
    with h5py.File(folder / f"{name}.once.h5") as file:
        item_rows = int(file["offsets"][1])
    rows = read_rows(folder / f"{name}.once.h5")
    items = 4 * round(NETWORKS[name][1] * size / 4)
    write_packed(folder / f"{name}.h5", np.resize(rows, (items * item_rows, rows.shape[1])), item_rows)


def prepare_model(folder: Path, name: str, arguments: str, fitter: str) -> None:
    """NAME.gmm.h5, and for the peers NAME.PRESET.npz, which holds all that the preset takes from it."""
    path = folder / f"{name}.gmm.h5"
    if not path.exists():
        run(folder, f"{fitter} fit-gmm {arguments} -o {path.name}")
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


def run(folder: Path, line: str, *paths: str) -> None:
    subprocess.run([*line.split(), *paths], cwd=folder, check=True)


def main(
    folder: Path, images: Path | None, vlfeat: Path | None, fitter: str, size: float, scale: bool
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    prepare_sift(folder, size)
    for name, arguments in SIFT_MODELS.items():
        prepare_model(folder, name, arguments, fitter)
    prepare_reduced(folder)
    if images:
        describe(folder, images.resolve())
    if (folder / "images.h5").exists():
        prepare_model(folder, "images", "images.h5 -k 256 --root --pca 80 --sample 256000", fitter)
    for name in NETWORKS:
        if (folder / f"{name}.once.h5").exists():
            prepare_network(folder, name, size)
            prepare_model(folder, name, f"{name}.once.h5 -k 64 --sample 60000", fitter)
    if scale:
        prepare_scale(folder)
    if vlfeat:
        build_vlfeat(folder, vlfeat)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--vlfeat", type=Path)
    parser.add_argument("--fitter", default="fvcli", help="the command that fits the models")
    parser.add_argument("--size", type=float, default=1, help="the inputs' share of their usual size")
    parser.add_argument("--scale", action="store_true", help="also write the inputs of that group")
    main(**vars(parser.parse_args()))
