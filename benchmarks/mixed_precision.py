"""What mixed precision does to descriptors and to accuracy: python benchmarks/mixed_precision.py IMAGES

IMAGES has a folder for each class. Some of each are described in float32, and again with --backend cuda.
Without a GPU, set FVCLI_TORCH_DEVICE=cpu: PyTorch's float16 autocast then runs on the CPU, slowly.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import h5py
import numpy as np


def fvcli(*words: object) -> None:
    subprocess.run(["fvcli", *map(str, words), "-q"], check=True)


def read(path: Path, key: str) -> np.ndarray:
    with h5py.File(path) as file:
        return file[key][()]


def relative_errors(found: np.ndarray, expected: np.ndarray) -> str:
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return f"median {np.median(errors):.1e}, worst {errors.max():.1e}"


def nearest_labels(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return labels[similarities.argmax(axis=1)]


def main(images: Path, network: str, per_class: int, size: int, scratch: Path) -> None:
    classes = [sorted(folder.iterdir()) for folder in sorted(images.iterdir()) if folder.is_dir()]
    chosen = [path for paths in classes for path in paths[:: len(paths) // per_class][:per_class]]
    single, mixed, model = scratch / "single.h5", scratch / "mixed.h5", scratch / "model.h5"
    extract = ["extract", *chosen, "--folder-labels", "--network", network, "--size", size]
    fvcli(*extract, "-o", single)
    fvcli(*extract, "-o", mixed, "--backend", "cuda")
    print(f"{len(chosen)} images; a descriptor's error:", end=" ")
    print(relative_errors(read(mixed, "descriptors"), read(single, "descriptors")))

    fvcli("fit-gmm", single, "-o", model)
    vectors = []
    for path in (single, mixed):
        fvcli("encode", path, "-m", model, "-o", path.with_suffix(".fv.h5"))
        vectors.append(read(path.with_suffix(".fv.h5"), "vectors"))
    print("a Fisher vector's error:", relative_errors(vectors[1], vectors[0]))
    labels = read(single, "labels")
    before, after = (nearest_labels(each, labels) for each in vectors)
    print(
        f"nearest neighbour: {np.mean(before == labels):.1%} in float32, {np.mean(after == labels):.1%} mixed"
    )
    print(f"answers that changed: {np.sum(before != after)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--network", default="facebook/dinov2-small")
    parser.add_argument("--per-class", type=int, default=5)
    parser.add_argument("--size", type=int, default=224)
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), scratch=Path(folder))
