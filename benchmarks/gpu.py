"""The cuda backend's table, beside plain PyTorch. It makes its own data, about 40 GB at full size.

    python benchmarks/gpu.py FOLDER
    FVCLI_TORCH_DEVICE=cpu python benchmarks/gpu.py FOLDER --scale 0.001 --small-network   # with no card

Commands run in this process, once to warm up and once timed, so start-up is left out. They go from the page
cache to a written file. The plain loops compute in float32 and write nothing.
"""

import argparse
import math
import os
import shlex
import time
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it, before NumPy loads

import h5py
import numpy as np
import torch
from PIL import Image
from timing import row, table

from fvcli.backends import choose_backend
from fvcli.backends.cuda.device import is_card, using
from fvcli.backends.cuda.fit import KernelScorer, has_kernels
from fvcli.batch import Rows
from fvcli.cli.main import execute
from fvcli.io.read.files import Files
from fvcli.mixture.file import load_model

SAMPLE = Path(__file__).resolve().parents[1] / "sample_data"
BACKEND = choose_backend("cuda")
DEVICE = BACKEND.device
POOL_ROWS = 200_000  # distinct rows, from which the items are drawn
PLAIN_ROWS = 1 << 18  # in a batch of the plain loops
PLAIN_IMAGES = 256
CHUNK_ROWS = 1 << 18  # what a fit gives the kernels at once, at K = 256
PROMISED_ERROR = 5e-4


def fvcli(line: str) -> None:
    try:
        execute([*shlex.split(line), "--quiet", "--force"])
    except SystemExit as ending:
        if ending.code:
            raise


def seconds(work) -> float:
    """Of its second run."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if is_card(DEVICE):
            torch.cuda.synchronize(DEVICE)
    return time.perf_counter() - started


def sift_bytes(random) -> np.ndarray:
    """The sample's real SIFT, with a little noise so that no two rows are the same."""
    with h5py.File(SAMPLE / "descriptors.h5") as file:
        rows = random.choice(file["descriptors"][:], POOL_ROWS)
    return (rows + random.normal(0, 4, rows.shape)).clip(0, 255).astype(np.uint8)


def reduced_sift(random) -> np.ndarray:
    rows = np.sqrt(sift_bytes(random), dtype=np.float32)
    rows -= rows.mean(axis=0)
    return rows @ np.linalg.eigh(rows.T @ rows)[1][:, -64:]


def tokens(dims: int, dtype: type, random) -> np.ndarray:
    """Stand-ins for a network's: clusters that overlap. The card's time does not depend on the values."""
    centres = random.standard_normal((100, dims), np.float32) / 2
    count = POOL_ROWS // 10
    return (random.choice(centres, count) + random.standard_normal((count, dims), np.float32)).astype(dtype)


# The target is in millions of rows a second.
ENCODES = {
    "sift": ("encode SIFT, D 64, K 256", reduced_sift, 10_000, 5000, "-k 256", 60),
    "bytes": ("encode SIFT bytes, root and PCA to 80", sift_bytes, 6000, 5000, "-k 256 --root --pca 80", 55),
    "tokens": ("encode tokens, D 384, K 32", partial(tokens, 384, np.float16), 20_000, 256, "-k 32", 5),
    "slides": ("encode slides, D 1,024, K 16", partial(tokens, 1024, np.float32), 200, 10_000, "-k 16", 4),
}


def make_items(path: str, draw, items: int, rows: int) -> None:
    if Path(path).exists():
        return
    random = np.random.default_rng(0)
    pool = draw(random)
    with h5py.File(path + ".part", "w") as file:
        file["offsets"] = rows * np.arange(items + 1)
        values = file.create_dataset("descriptors", (items * rows, pool.shape[1]), pool.dtype)
        for start in range(0, len(values), rows):
            values[start : start + rows] = random.choice(pool, rows)
    os.rename(path + ".part", path)


def plain_sums(model):
    """What a user would write: from x (B, N, D), the sums of g, g z and g z^2."""
    arrays = model.mixture.arrays().values()
    weights, means, variances = (torch.tensor(own, dtype=torch.float32, device=DEVICE) for own in arrays)
    constants = weights.log() - (variances.log() + means**2 / variances).sum(dim=1) / 2

    def sums(x):
        g = (x @ (means / variances).T - (x * x) @ (0.5 / variances).T + constants).softmax(dim=2)
        mass, first, second = g.sum(dim=1)[..., None], g.mT @ x, g.mT @ (x * x)
        z = (first - mass * means) / variances.sqrt()
        return mass, z, (second - 2 * means * first + mass * means**2) / variances

    return sums


def plain_encode(path: str, model, rows: int) -> None:
    sums = plain_sums(model)
    weights = torch.tensor(model.mixture.weights[:, None], dtype=torch.float32, device=DEVICE)
    projection = model.preprocess.projection
    if projection is not None:
        projection = torch.tensor(projection, dtype=torch.float32, device=DEVICE)
    step = rows * max(PLAIN_ROWS // rows, 1)
    with h5py.File(path) as file:
        stored = file["descriptors"]
        for start in range(0, len(stored), step):
            x = torch.from_numpy(stored[start : start + step]).to(DEVICE).float().unflatten(0, (-1, rows))
            if projection is not None:
                x = torch.nn.functional.normalize(x, p=1, dim=2).sqrt() @ projection.T
            mass, z, z_squared = sums(x)
            parts = [mass - rows * weights, z, (z_squared - mass) / math.sqrt(2)]
            vectors = torch.cat([(part / weights.sqrt()).flatten(1) for part in parts], dim=1)
            torch.nn.functional.normalize(vectors.abs().sqrt().copysign(vectors)).cpu()


def worst_error(name: str) -> float:
    """Of the first few vectors on the card, against NumPy's in float64."""
    with h5py.File(f"{name}.h5") as file:
        offsets = file["offsets"][:4]
        np.savez("few.npz", descriptors=file["descriptors"][: offsets[-1]], offsets=offsets)
    fvcli(f"encode few.npz -m {name}.gmm.h5 --preset improved --backend numpy --precision double -o few.npy")
    expected = np.load("few.npy")
    with h5py.File("out.h5") as file:
        return np.linalg.norm(file["vectors"][: len(expected)] - expected, axis=1).max()


def report(work: str, unit: str, ours: float, plain: float | None, target: float) -> None:
    faster = plain and (plain / ours if unit == "s" else ours / plain)
    row(work, unit, f"{ours:.4g}", f"{plain:.4g}" if plain else "", f"{faster:.1f}" if plain else "", target)


def prepared(name: str, scale: float):
    """Make `name`.h5 and its model. Returns the model and the millions of rows."""
    _, draw, items, rows, fit, _ = ENCODES[name]
    items = max(round(items * scale), 2)
    make_items(f"{name}.h5", draw, items, rows)
    if not Path(f"{name}.gmm.h5").exists():
        fvcli(f"fit-gmm {name}.h5 {fit} --sample 100000 --restarts 1 --max-iter 20 -o {name}.gmm.h5")
    return load_model(Files(), f"{name}.gmm.h5"), items * rows / 1e6


def encodes(scale: float) -> None:
    for name, (title, _, _, rows, _, target) in ENCODES.items():
        model, millions = prepared(name, scale)
        line = f"encode {name}.h5 -m {name}.gmm.h5 --preset improved --backend cuda -o out.h5"
        ours = seconds(partial(fvcli, line))
        if not (error := worst_error(name)) < PROMISED_ERROR:
            raise SystemExit(f"{title}: a vector is off by {error:.1e}")
        plain = seconds(partial(plain_encode, f"{name}.h5", model, rows))
        report(title, "M rows/s", millions / ours, millions / plain, target)


def fits(scale: float) -> None:
    model, _ = prepared("sift", scale)
    make_items("fit.h5", reduced_sift, max(round(2000 * scale), 2), 5000)
    with h5py.File("fit.h5") as file:
        values = torch.from_numpy(file["descriptors"][:]).to(DEVICE)
    millions = len(values) / 1e6
    chunks = [Rows(chunk) for chunk in values.split(CHUNK_ROWS)]
    sums = plain_sums(model)
    with using(DEVICE):
        plain = millions / seconds(lambda: [sums(chunk[None]) for chunk in values.split(PLAIN_ROWS)])
        for rough, title, target in [(False, "an EM pass", 500), (True, "an early EM pass", 1100)]:
            scorer = KernelScorer(model.mixture, DEVICE, rough) if has_kernels(DEVICE) else None
            if not (scorer and scorer.accurate and scorer.moments(chunks)):
                scorer = BACKEND.scorer(model.mixture)
                title += " (in float64, without the kernels)"
            ours = millions / seconds(partial(scorer.moments, chunks))
            report(f"{title} over SIFT on the card", "M rows/s", ours, plain, target)
    line = "fit-gmm fit.h5 -k 256 --backend cuda -o fit.gmm.h5"
    report(f"fit-gmm, {millions:g} million SIFT rows", "s", seconds(partial(fvcli, line)), None, 1)


def make_images(folder: str, count: int) -> None:
    """Small JPEGs, each another crop of the sample's photograph."""
    if Path(folder).exists():
        return
    os.mkdir(folder)
    photo = Image.open(SAMPLE / "wall.jpg").convert("RGB").resize((640, 640))
    for number, (x, y) in enumerate(np.random.default_rng(0).integers(384, size=(count, 2)).tolist()):
        photo.crop((x, y, x + 256, y + 256)).save(f"{folder}/{number}.jpg")


def extracts(scale: float, small: bool) -> None:
    import transformers

    # Untrained weights take as long as trained ones, and need no download.
    shape = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 48} if small else {}
    network = transformers.ViTModel(transformers.ViTConfig(**shape)).eval()
    processor = transformers.ViTImageProcessor()
    transformers.logging.disable_progress_bar()
    for part in (network, processor):
        part.save_pretrained("network")
    counts = {"few": max(round(1000 * scale), 2), "many": max(round(13_000 * scale), 40)}
    times = {}
    for folder, count in counts.items():
        make_images(folder, count)
        times[folder] = seconds(
            partial(fvcli, f"extract {folder} --network network --backend cuda -o out.h5")
        )
    # The difference leaves out the loading of the network.
    ours = (counts["many"] - counts["few"]) / (times["many"] - times["few"])
    paths = sorted(Path("few").iterdir())
    network.to(DEVICE)

    @torch.no_grad()
    def plain() -> None:
        for start in range(0, len(paths), PLAIN_IMAGES):
            images = [Image.open(path) for path in paths[start : start + PLAIN_IMAGES]]
            network(processor(images, return_tensors="pt").pixel_values.to(DEVICE)).last_hidden_state.cpu()

    report(
        f"extract with {'a toy ViT' if small else 'a ViT-B'}",
        "images/s",
        ours,
        len(paths) / seconds(plain),
        3000,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data is made, or found again")
    parser.add_argument("--scale", type=float, default=1, help="the share of the full number of items")
    parser.add_argument("--only", choices=["encode", "fit", "extract"])
    parser.add_argument("--small-network", action="store_true", help="a toy in place of the ViT-B")
    given = parser.parse_args()
    folder = given.folder / f"scale-{given.scale:g}"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    print(f"{BACKEND.details()['device']}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}")
    table("Work", "Unit", "fvcli", "plain PyTorch", "Times as fast", "Target on an H100")
    parts = {"encode": encodes, "fit": fits, "extract": partial(extracts, small=given.small_network)}
    for name in [given.only] if given.only else parts:
        parts[name](given.scale)


if __name__ == "__main__":
    main()
