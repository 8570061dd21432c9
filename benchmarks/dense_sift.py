"""Time dense SIFT beside VLFeat's, and over threads: python benchmarks/dense_sift.py IMAGES

VLFeat (Debian's libvlfeat1) runs in its fast mode with the same cells and step, on one thread. It gets its
pyramids ready made, and fvcli makes its own. Those times are CPU time, and the best of three.
"""

import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.extract import sift
from fvcli.extract.extraction import Extraction
from fvcli.extract.finding import find_images
from fvcli.extract.images import decode
from fvcli.extract.options import ExtractOptions
from fvcli.extract.workers import keep_freed_memory
from fvcli.io.read.files import Files
from fvcli.io.read.options import InputOptions
from fvcli.io.write.publish import Output

MAX_IMAGES = 100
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
    grey: np.ndarray, cell: int = sift.CELL, step: int = sift.CELL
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


def spread(folder: str) -> list[str]:
    """Some images from all over the folder."""
    found = find_images(Files(), [folder])
    return [path for _, path in found[:: -(-len(found) // MAX_IMAGES)]]


def beside_vlfeat(folder: str) -> None:
    originals = [decode(Files().find(path)) for path in spread(folder)]
    for image in originals:
        image.thumbnail((sift.DEFAULT_SIZE, sift.DEFAULT_SIZE))
    images = [(sift.as_grey(image, image.size), image.size) for image in originals]
    levels = [
        np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR))
        for grey, _ in images
        for size in sift.pyramid_sizes(grey.shape[::-1])
    ]
    keep_freed_memory()  # as the command does; it serves VLFeat too
    contenders = {
        "fvcli": lambda: sum(len(sift.describe(*image)[0]) for image in images),
        "VLFeat": lambda: sum(len(vlfeat_level(level)[0]) for level in levels),
    }
    with threadpool_limits(1):
        runs = [
            {name: timed(run, time.process_time) for name, run in contenders.items()} for _ in range(REPEATS)
        ]
    best = {name: min(run[name] for run in runs) for name in contenders}
    for name, (seconds, rows) in best.items():
        print(f"{name}: {rows} descriptors in {seconds:.2f} s, {rows / seconds:,.0f} a second")
    print(f"fvcli runs at {best['VLFeat'][0] / best['fvcli'][0]:.2f} times VLFeat's speed")


def timed(run: Callable, clock: Callable[[], float]) -> tuple[float, object]:
    started = clock()
    result = run()
    return clock() - started, result


def extract(folder: str, threads: int) -> None:
    """The whole command, but for the start of Python and its imports."""
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(Output(f"{scratch}/out.h5", kind="descriptors"), Machine(threads=threads))
        Extraction(job.files, [folder], ExtractOptions(), InputOptions(), job.machine).write(job)


def all_cpu_time() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def over_threads(folder: str) -> None:
    """What limits the gain on many cores is this process, with its one GIL.

    The serial share is the time of its main thread, which lists, opens and orders the images. The GIL's share
    is at most the time of all its threads outside the system, which includes the checksum.
    """
    cores = len(os.sched_getaffinity(0))
    seconds = {}
    for threads in sorted({1, 2, cores}):
        main, user, everything = time.thread_time(), os.times().user, all_cpu_time()
        runs = [timed(partial(extract, folder, threads), time.perf_counter) for _ in range(2)]
        seconds[threads] = min(runs)[0]
        total = all_cpu_time() - everything
        print(f"--threads {threads}: {seconds[threads]:.2f} s, {total / len(runs):.2f} s of CPU time")
        if threads > 1:
            gain = seconds[1] / seconds[threads]
            serial, python = (time.thread_time() - main) / total, (os.times().user - user) / total
            print(f"  {gain:.2f} times one; serial {serial:.1%}; GIL at most {python:.1%}")


if __name__ == "__main__":
    beside_vlfeat(sys.argv[1])
    over_threads(sys.argv[1])
