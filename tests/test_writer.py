"""The writer under every output: its threads, its checksum, and what it leaves if it is killed."""

import csv
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import fails, load

from fvcli.io.kinds import KINDS
from fvcli.io.write import draft, text_matrices
from fvcli.io.write.matrices import Sheet, export
from fvcli.io.write.proof import is_untouched
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes
from fvcli.io.write.result import Layout, Result, write_result
from fvcli.io.write.tables import write_table

ROWS = np.random.default_rng(0).normal(size=(300, 50)).astype("f4")
NAMES = [str(i) for i in range(len(ROWS))]


def sheet(names=NAMES):
    return Sheet(attributes("vectors", "", {}), ROWS.shape[1], ROWS.dtype, {"names": names})


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(draft, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(draft, "MIN_VIEW_BYTES", 500)


@pytest.mark.parametrize("format", KINDS["vectors"].formats)
def test_the_bytes_and_their_proof_depend_on_neither_threads_nor_pieces(format):
    for name, threads, pieces in (("a", 1, 1), ("b", 16, 7), ("c", 3, 400)):
        export(Output(name, format, kind="vectors", threads=threads), sheet(), np.array_split(ROWS, pieces))
        assert Path(name).read_bytes() == Path("a").read_bytes()
        assert is_untouched(name)


@pytest.mark.parametrize("format", KINDS["vectors"].formats)
def test_what_a_killed_job_leaves_does_not_open(format):
    def pieces():
        yield ROWS[:200]
        shutil.copyfile(*Path().glob(".*.part"), f"rescued.{format}")
        yield ROWS[200:]

    export(Output("out", format), sheet(), pieces())
    empty = not os.path.getsize(f"rescued.{format}")
    fails(
        f"info rescued.{format}",
        saying="empty" if empty else "truncated" if format == "fvecs" else "unfinished",
    )
    if format in ("h5", "npy"):
        with pytest.raises((OSError, ValueError)):
            (h5py.File if format == "h5" else np.load)(f"rescued.{format}")


def test_a_failure_in_a_writing_thread_publishes_nothing(monkeypatch):
    def pwrite(descriptor, data, position, real=os.pwrite):
        if position == 40960:
            raise OSError(28, "No space left on device")
        return real(descriptor, data, position)

    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(ValueError, match="No space left"):
        export(Output("out", "npy", threads=16), sheet(), [ROWS])
    assert not os.listdir()


def test_rows_that_never_come_are_not_published_as_zeros():
    result = Result({}, {}, {"rows": Layout(ROWS.shape, ROWS.dtype)})
    with pytest.raises(AssertionError):
        write_result(Output("out"), result, [{"rows": ROWS[:-1]}])
    assert not os.listdir()
    write_result(Output("out"), result, [{"rows": ROWS[:9]}, {"rows": np.asfortranarray(ROWS[9:], "f8")}])
    assert_array_equal(load("out")["rows"], ROWS)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_any_number_reads_back_from_a_table(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(48_000), dtype).reshape(-1, 3).copy()
    values[0] = [0, 100, -7] if dtype == "i8" else [np.inf, -np.inf, np.nan]
    texts = ["=x\ty", "null", "", "a b"] * (len(values) // 4)
    write_table(Output("out", "tsv"), list("tabc"), [[texts, values[:, 0], values[:, 1:]]])
    with open("out", newline="") as file:
        header, *rows = csv.reader(file, delimiter="\t")
    assert header == list("tabc")
    assert [row[0] for row in rows[:4]] == ["'=x\ty", "null", "", "a b"]
    assert_array_equal(np.array([row[1:] for row in rows]).astype(dtype), values)


@pytest.mark.parametrize("format", ["csv", "libsvm"])
def test_very_long_rows_are_written_in_runs(format, monkeypatch):
    export(Output("whole", format), sheet(), [ROWS])
    monkeypatch.setattr(text_matrices, "VALUES_AT_ONCE", 16)
    export(Output("runs", format), sheet(), [ROWS])
    assert Path("runs").read_bytes() == Path("whole").read_bytes()


def test_hloc_takes_items_inside_items():
    names = ["a/b/c", "a", "é/x", "d", "d/e", "./f//g"]
    export(Output("out", "hloc"), sheet(names), [ROWS[:6]])
    with h5py.File("out") as file:
        assert_array_equal([file[name]["global_descriptor"] for name in names], ROWS[:6])
        assert [file[name].attrs["index"] for name in names] == list(range(6))
