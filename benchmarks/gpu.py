"""The GPU backend beside plain PyTorch: python gpu.py FOLDER, after speed.py has filled FOLDER."""

import os
import sys
import time
from collections.abc import Callable

import h5py
import torch
from timing import OUTPUT, timed

from fvcli.backends import choose_backend
from fvcli.backends.cuda import DEVICE
from fvcli.backends.expansion import Expansion
from fvcli.containers.files import Files
from fvcli.core.moments import Rows
from fvcli.kinds.model import load_model

BLOCK_ROWS = 1 << 19


def seconds(work: Callable[[], object]) -> float:
    work()  # compiles the kernels
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def plain_pytorch(blocks: list[Rows], expansion: Expansion) -> torch.Tensor:
    """Two float32 products and a softmax for each block."""
    centre, scale, coefficients = (
        torch.tensor(array, dtype=torch.float32, device=DEVICE)
        for array in (expansion.centre, expansion.scale, expansion.double)
    )
    sums = torch.zeros_like(coefficients)
    for block in blocks:
        u = (block.values - centre) * scale
        terms = torch.cat([u, u * u, torch.ones_like(u[:, :1])], dim=1)
        sums += torch.softmax(terms @ coefficients.T, dim=1).T @ terms
    return sums.cpu()


def main(folder: str) -> None:
    os.chdir(folder)
    backend, mixture = choose_backend("cuda"), load_model(Files(), "sift64.gmm.h5").mixture
    with h5py.File("sift64.h5") as file:
        count = len(file["descriptors"])
        started = time.perf_counter()
        blocks = [
            backend.keep(Rows(file["descriptors"][at : at + BLOCK_ROWS]))
            for at in range(0, count, BLOCK_ROWS)
        ]
        blocks[-1].values.cpu()
        copying = time.perf_counter() - started
    scorer, expansion = backend.scorer(mixture), Expansion.of(mixture, float32=False, precise=False)
    ours = seconds(lambda: [scorer.moments([block]) for block in blocks])
    theirs = seconds(lambda: plain_pytorch(blocks, expansion))
    encoding = timed(
        f"fvcli encode sift64.h5 -m sift64.gmm.h5 --backend cuda -o {OUTPUT} -q", "sift64.h5"
    ).seconds
    print(backend.details()["device"])
    print(f"EM on resident rows: {count / ours / 1e6:.3g}M a second, {theirs / ours:.2g} times plain PyTorch")
    print(f"encode: {copying / encoding:.0%} of the rate at which its input is read and copied")


if __name__ == "__main__":
    main(sys.argv[1])
