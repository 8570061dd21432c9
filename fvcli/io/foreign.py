"""Formats that users bring and fvcli does not read, or not in that place: the name of each, and a way in."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from fvcli.errors import FvError
from fvcli.io.kinds import UNFINISHED

HEAD_BYTES = 1024
READABLE = "Save the descriptors in a usual format, such as .npy, HDF5 or CSV."


class Format(NamedTuple):
    name: str
    start: bytes  # a regular expression for a file's first bytes
    suffixes: str  # by which a folder's files are known without opening them
    remedy: str

    def error(self, subject: str = "it is") -> FvError:
        return FvError(f"{subject} {self.name}, which is not a format that fvcli reads", self.remedy)


ZARR = Format("Zarr", b"(?!)", ".zarr", "Save its arrays as .npy or HDF5; from AnnData, with write_h5ad.")
FOREIGN = (
    ZARR,
    Format("a pickle (opening one could run code)", rb"\x80[\x02-\x05]", ".pkl .pickle", READABLE),
    Format("YAML or XML", rb"%YAML|<\?xml", "", READABLE),
    Format(
        "Octave's own",
        rb"# Created by Octave|# name: \w+\s+# type: |Octave-1-",
        "",
        "Save it with `save -v7`.",
    ),
    Format(
        "ARFF",
        rb"(\s|%[^\n]*\n)*@(?i:relation)\s",
        ".arff",
        "Save it as CSV, with a line for each row of a bag.",
    ),
    Format("PLY", rb"ply\r?\nformat ", ".ply", "Save the vertices or their descriptors as (N, D) in .npy."),
    Format("LAS", rb"LASF\0", ".las .laz", "Save the points as (N, D) in .npy."),
    Format("WAV audio", rb"RIFF....WAVE", ".wav", "Compute frames such as MFCCs, and save them as .npy."),
    Format(
        "audio", rb"fLaC\0|OggS\0|ID3[\2-\4]", ".flac .ogg .mp3", "Compute frames, and save them as .npy."
    ),
    Format("Arrow or Feather", rb"ARROW1\0", ".arrow .feather", "Save it as Parquet."),
    Format("R's own", rb"RD[XA][23]\n|X\n\0\0\0", ".rds .rdata .rda", "Save it with write.csv, or as .h5ad."),
    Format("netCDF-3", rb"CDF[\1\2\5]", "", "Convert it: nccopy -k netCDF-4 OLD NEW"),
    Format("Matrix Market", rb"%%MatrixMarket", ".mtx", "Read it with scanpy, and save it as .h5ad."),
)
# What is read elsewhere, and turns up where text was expected.
NOT_TEXT = {
    rb"PK\x03\x04.*(Content_Types|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "a workbook such as .xlsx, which is read only for labels and --select",
        "Save the sheet as CSV.",
    ),
    rb"PK\x03\x04.*\.npy": ("a NumPy .npz, not text", "Give a text file here."),
    rb"PK\x03\x04": ("a zip archive", "Unpack it."),
    rb"\x93NUMPY": ("a NumPy .npy, not text", "Give a text file here."),
    rb"\x89HDF": ("HDF5, not text", "Give a text file here."),
    rb"MATLAB \d.\d MAT-file": ("a MATLAB file, not text", "Give a text file here."),
    rb"FCS\d\.\d    ": ("an FCS file, not text", "Give a text file here."),
    rb"PAR1\x15": ("Parquet, not text", "Give a text file here."),
    rb"\x1f\x8b": ("compressed with gzip, and its name does not end in .csv.gz or the like", "Unpack it."),
    rb"\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|RIFF....WEBP": (
        "an image",
        "Make descriptors with `fvcli extract`.",
    ),
    re.escape(UNFINISHED): ("unfinished: the job that was writing it was killed", "Run that job again."),
    rb"version https://git-lfs": ("a Git LFS pointer, not the data", "Fetch the data: git lfs pull"),
}
ANY_START = re.compile(b"|".join([*(known.start for known in FOREIGN), *NOT_TEXT]), re.DOTALL)
BY_SUFFIX = {ending: known for known in FOREIGN for ending in known.suffixes.split()}


def refuse(head: bytes, name: str) -> None:
    """Name the format of a file that starts with `head`, if it is known not to be text that fvcli reads."""
    if known := by_suffix(name):
        raise known.error()
    if not ANY_START.match(head):
        return
    for known in FOREIGN:
        if re.match(known.start, head, re.DOTALL):
            raise known.error()
    for start, (what, remedy) in NOT_TEXT.items():
        if re.match(start, head, re.DOTALL):
            raise FvError(f"it is {what}", remedy)


def by_suffix(name: str) -> Format | None:
    return BY_SUFFIX.get(os.path.splitext(name)[1].lower())


def is_zarr(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("zarr.json", ".zgroup", ".zarray"))
