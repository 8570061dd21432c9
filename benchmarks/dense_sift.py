"""Time fvcli's dense SIFT beside VLFeat's: python benchmarks/dense_sift.py IMAGES

Both get the same pyramids, ready in memory, and one thread. VLFeat (Debian's libvlfeat1) runs in its fast
mode with the same cells and step. The times are CPU time, and the best of three.
"""

import ctypes
import sys
import time
from collections.abc import Callable

import numpy as np
from PIL import Image

from fvcli.extract import sift
from fvcli.extract.finding import find_images
from fvcli.extract.images import decode
from fvcli.io.read.files import Files

MOST_IMAGES = 100
REPEATS = 3


class Geometry(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("directions", "across", "down", "width", "height")]


class Filter(ctypes.Structure):
    """The start of VlDsiftFilter. Its accessors are inline functions, which the library does not export."""

    _fields_ = [
        ("size", ctypes.c_int * 2),
        ("steps", ctypes.c_int * 2),
        ("bounds", ctypes.c_int * 4),
        ("geometry", Geometry),
        ("flat_window", ctypes.c_int),
        ("window", ctypes.c_double),
        ("count", ctypes.c_int),
        ("dims", ctypes.c_int),
        ("frames", ctypes.POINTER(ctypes.c_double)),  # x, y, scale and norm
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    ]


library = ctypes.CDLL("libvl.so.1")
library.vl_dsift_new_basic.restype = ctypes.POINTER(Filter)


def vlfeat_level(
    grey: np.ndarray, cell: int = sift.CELL, step: int = sift.STEP
) -> tuple[np.ndarray, np.ndarray]:
    """Unit-length descriptors (N, 128), and their centres (N, 2) with the first pixel's at 0."""
    grey = np.ascontiguousarray(grey, np.float32)
    height, width = grey.shape
    handle = library.vl_dsift_new_basic(width, height, step, cell)
    state = handle.contents
    state.flat_window = 1
    library.vl_dsift_process(handle, grey.ctypes.data_as(ctypes.c_void_p))
    descriptors = np.ctypeslib.as_array(state.descriptors, (state.count, state.dims)).copy()
    centres = np.ctypeslib.as_array(state.frames, (state.count, 4))[:, :2].copy()
    library.vl_dsift_delete(handle)
    return descriptors, centres


def pyramids(folder: str) -> list[np.ndarray]:
    """Every level of some images from all over the folder."""
    files = Files()
    found = find_images(files, [folder])
    levels = []
    for _, path in found[:: -(-len(found) // MOST_IMAGES)]:
        image = Image.fromarray(sift.DenseSift().prepare(decode(files.find(path))))
        levels += [np.asarray(sift.shrink(image, size)) for size in sift.pyramid_sizes(image.size)]
    return levels


def timed(describe: Callable, levels: list[np.ndarray]) -> tuple[float, int]:
    """The seconds, and the number of descriptors."""
    started = time.process_time()
    rows = sum(len(describe(level)[0]) for level in levels)
    return time.process_time() - started, rows


def main(folder: str) -> None:
    levels = pyramids(folder)
    contenders = {"fvcli": sift.describe_level, "VLFeat": vlfeat_level}
    runs = [{name: timed(describe, levels) for name, describe in contenders.items()} for _ in range(REPEATS)]
    best = {name: min(run[name] for run in runs) for name in contenders}
    for name, (seconds, rows) in best.items():
        print(f"{name}: {rows} descriptors in {seconds:.2f} s, {rows / seconds:,.0f} a second")
    print(f"fvcli runs at {best['VLFeat'][0] / best['fvcli'][0]:.2f} times VLFeat's speed")


if __name__ == "__main__":
    main(sys.argv[1])
