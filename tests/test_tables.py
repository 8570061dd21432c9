"""Bags in one table, and the formats of cytometry, single cells and data frames."""

import errno
import os
import warnings
from pathlib import Path

import anndata
import flowio
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from fixtures import A, B, catalog, check
from numpy.testing import assert_array_equal
from support import fails, read, report, save_hdf5

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.formats import hdf5
from fvcli.io.read import view
from fvcli.io.read.files import Files
from fvcli.io.read.in_memory import catalog_in_memory
from fvcli.io.read.opening import open_catalog
from fvcli.io.read.options import InputOptions

GENES = [f"g{i}" for i in range(8)]
TOGETHER = np.repeat(["b", "a", "c"], [7, 1, 12])
APART = np.array(list("bacbccbcbcccbcccbcbc"))


def save_table(format, bags):
    """B's rows, with their bags, and for each bag a class and a donor."""
    beside = {"bag": bags, "kind": np.where(bags == "a", "x", "y"), "donor_id": (bags == "c") + 7}
    frame = pd.DataFrame(B, columns=GENES).assign(**beside)
    path = f"t.{format.partition('-')[0]}"
    if format == "csv":
        frame.to_csv(path, index=False)
    elif format == "parquet":
        frame.set_axis(range(40, 0, -2)).to_parquet(path, row_group_size=6)
    elif format == "parquet-lists":
        pd.DataFrame({"embedding": list(B), **beside}).to_parquet(path)
    elif format == "npz":
        np.savez(path, X=B, **beside)
    elif format == "mat":
        scipy.io.savemat(path, {"X": B.T, **beside})
    else:
        matrix = {"h5ad-csr": scipy.sparse.csr_matrix, "h5ad-csc": scipy.sparse.csc_matrix}.get(
            format, np.array
        )
        index = pd.Index(list(map(str, range(20))), dtype=object)
        obs = pd.DataFrame(beside, index=index).astype({"bag": object, "kind": object})
        var = pd.DataFrame(index=pd.Index(GENES, dtype=object))
        with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
            warnings.simplefilter("ignore")
            anndata.AnnData(matrix(B), obs, var, obsm={"pca": B[:, :3]}).write_h5ad(path)
    return path


@pytest.mark.parametrize("bags", [TOGETHER, APART], ids=["together", "apart"])
@pytest.mark.parametrize(
    "format", ["csv", "parquet", "parquet-lists", "npz", "mat", "h5ad", "h5ad-csr", "h5ad-csc"]
)
def test_a_column_cuts_rows_into_bags(format, bags, monkeypatch):
    monkeypatch.setattr(view, "PIECE_VALUES", 50)
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    path = save_table(format, bags)
    options = {"item_column": "Bag", "label_column": "kind"}
    check(read(path, **options), {name: B[bags == name] for name in "bac"})
    found = catalog(path, **options)
    assert (found.labels, found.groups) == (["y", "x", "y"], ["7", "7", "8"])
    if format != "parquet-lists":
        some = read(path, columns="5,2", drop_rows=1, **options)
        check(some, {name: B[bags == name][1:, [5, 2]] for name in "bac"})


def test_weights_and_positions_follow_their_rows():
    np.savez("x.npz", features=B, bag=APART, mass=B[:, 0], coords=B[:, :2])
    item = catalog("x.npz", item_column="bag", weights="mass").items[2]
    assert_array_equal(item.read(2, 9).weights, B[APART == "c"][2:9, 0])
    assert_array_equal(item.points(2, 9), B[APART == "c"][2:9, :2])


def test_bags_with_no_header():
    Path("t.csv").write_text("1,5,0.5,2\n0,6,1.5,3\n1,5,2.5,4\n")
    assert report("info t.csv --label-column 0 --item-column 1 --json")["labels"] == {"1": 1, "0": 1}
    check(read("t.csv", label_column="0", item_column="1"), {"5": [[0.5, 2], [2.5, 4]], "6": [[1.5, 3]]})


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("a,x,1\nb,x,2\na,y,3\n", "'a' differ in kind"), ("a,x,1\n,x,2\n", "row 1 names no item")],
)
def test_bags_in_doubt(rows, cause):
    Path("t.csv").write_text(f"bag,kind,v\n{rows}")
    with pytest.raises(FvError, match=cause):
        catalog("t.csv", item_column="bag", label_column="kind")


def test_other_matrices_and_named_genes():
    path = save_table("h5ad-csr", APART)
    check(read(f"{path}::obsm/pca", item_column="bag"), {name: B[name == APART, :3] for name in "bac"})
    check(read(path, columns="G7,g0"), {"t": B[:, [7, 0]]})
    assert catalog(path).columns == tuple(GENES)


def test_what_parquet_cannot_give():
    pd.DataFrame({"a": [1, None], "b": ["x", "y"], "c": [[1.0], [1.0, 2.0]]}).to_parquet("t.parquet")
    for columns, cause in {"a": "row 1 is NaN", "a,b": "--label-column b", "c": "uneven"}.items():
        with pytest.raises(FvError, match=cause):
            read("t.parquet", columns=columns)


def test_a_table_among_arrays_is_no_item():
    np.save("x.npy", A)
    save_table("parquet", APART)
    check(read("."), {"x": A})


def test_labels_from_parquet():
    pd.DataFrame({"id": ["b", "a"], "label": [1.0, None]}).to_parquet("t.parquet")
    assert catalog(save_hdf5("x.h5", {"a": A, "b": B}), labels=("t.parquet",)).labels == ["", "1"]


def save_fcs(path, rows, markers):
    with open(path, "wb") as file:
        flowio.create_fcs(file, rows.ravel().tolist(), ["FSC", "FL1", "FL2", "Time"], markers)


def test_channels_go_by_either_name():
    save_fcs("a.fcs", A[:, :4], ["", "CD3", "CD4", ""])
    save_fcs("b.fcs", B[:, :4], ["", "CD4", "CD3", ""])
    check(read("."), {"a": A[:, :3], "b": B[:, [0, 2, 1]]})
    check(read(".", columns="cd4"), {"a": A[:, [2]], "b": B[:, [1]]})
    check(read(".", columns="FL2,time"), {"a": A[:, 2:4], "b": B[:, 2:4]})
    save_fcs("c.fcs", A[:, :4], ["", "CD3", "CD8", ""])
    with pytest.raises(FvError, match="CD8"):
        read(".")


@pytest.mark.parametrize("format", ["fcs", "parquet"])
def test_files_that_were_cut_short(format):
    path = "t.fcs" if format == "fcs" else save_table(format, APART)
    save_fcs("t.fcs", B[:, :4], None)
    os.truncate(path, os.path.getsize(path) - 40)
    fails("info", path, saying="truncated or corrupt")


@pytest.mark.parametrize(
    ("name", "content", "called"),
    [
        ("x.data", b"% Musk\n@RELATION musk\n@data\n1,2\n", "ARFF"),
        ("x.txt", b"ply\nformat ascii 1.0\n1 2 3\n", "PLY"),
        ("d/x.wav", b"RIFF\0\0\0\0WAVE", "WAV"),
        ("d/.zgroup", b"{}", "Zarr"),
        ("d/x.zarr/X/0.0", b"\1", "Zarr"),
        ("x.xlsx", b"PK\x03\x04\0[Content_Types].xml", "workbook"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, content, called):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    with pytest.raises(FvError, match=called):
        read(name.partition("/")[0])


def test_other_files_where_text_was_expected():
    np.savez("x.npz", a=A, b=B)
    save_fcs("x.fcs", A[:, :4], None)
    fails("info x.npz --select @x.npz", saying="NumPy .npz")
    fails("info x.npz --names @x.fcs", saying="FCS")
    fails("info x.npz --labels x.fcs", saying="FCS")


def test_a_prtools_object_is_named():
    record = np.array([[(B,)]], [("data", object)])
    scipy.io.savemat("x.mat", {"a": scipy.io.matlab.MatlabObject(record, "prdataset")})
    fails("info x.mat", saying=["PRTools", "getlabels"])


def test_numbers_in_a_header():
    Path("t.csv").write_text("Row,Column,Celltype,0,1,2,3,4\n1,1,5,10,11,12,13,14\n1,2,6,20,21,22,23,24\n")
    assert_array_equal(read("t.csv", columns="3-7")["t"], [range(10, 15), range(20, 25)])
    with pytest.raises(FvError, match="name:3-4 or place:3-4"):
        read("t.csv", columns="3-4")
    assert_array_equal(read("t.csv", columns="name:3-4,place:3")["t"], [[13, 14, 10], [23, 24, 20]])
    Path("u.csv").write_text("Row,450,460\n1,5,6\n2,7,8\n")
    with pytest.raises(FvError, match="--header"):
        read("u.csv", columns="1-2")


def test_a_slip_far_down_has_its_line(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    Path("t.csv").write_bytes(b"x,y\r\n\r\n" + b"1,2\r\n" * 300 + b"3,oops\r\n")
    with pytest.raises(FvError, match=r"row 300 \(line 303\)"):
        read("t.csv")


def test_a_table_is_read_alike_by_any_number_of_threads():
    values = np.random.default_rng(0).normal(size=(1000, 3))
    lines = "".join(f"{x!r},k{i % 3},{y!r},{z!r}\n" for i, (x, y, z) in enumerate(values.tolist()))
    Path("t.csv").write_text("x,kind,y,z\n" + lines * 60)
    item = open_catalog(Files(threads=3), ["t.csv"], InputOptions(label_column="kind"), True).items[0]
    assert_array_equal(item.read(0, item.rows).values, np.tile(values, (60, 1)))
    assert_array_equal(item.row_classes(0, item.rows), np.tile(np.arange(1000) % 3, 60))


def test_a_neighbours_header_is_only_a_guess():
    Path("a.csv").write_text("x;y\n1.5;2\n")
    Path("b.csv").write_text("x;y\n3,5;4\n")
    check(read("."), {"a": [[1.5, 2]], "b": [[3.5, 4]]})


def test_a_pooled_output_is_a_companion(caplog):
    np.savez("x.npz", last_hidden_state=[A, A], pooler_output=A[:2])
    check(read("x.npz"), {"x/0": A, "x/1": A})
    assert not caplog.messages


def test_a_folder_with_each_slide_twice():
    for folder in ("d/h5_files", "d/pt_files"):
        os.makedirs(folder)
    save_hdf5("d/h5_files/s.h5", {"features": A})
    Path("d/pt_files/s.pt").write_bytes(b"")
    fails("info d", saying=["two formats", "d/h5_files/*.h5"])


def test_a_file_that_the_calling_program_has_open():
    save_hdf5("x.h5", {"a": A})
    with h5py.File("x.h5", "a") as file:
        file["b"] = B  # and not flushed
        check(read("x.h5"), {"a": A, "b": B})


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EIO, "I/O error"), RuntimeError("Can't read data (file read failed: errno = 5, ...)")],
)
def test_a_failing_disk_is_not_a_bad_item(error, monkeypatch):
    np.save("a.npy", A)
    save_hdf5("b.h5", {"x": B})

    def fail(*arguments, **settings):
        raise error

    monkeypatch.setattr(hdf5.h5o, "open", fail)
    fails("mle a.npy b.h5 --on-error skip", saying=os.strerror(errno.EIO))


def test_arrays_and_frames_in_memory():
    frame = pd.DataFrame(A[:, :3], columns=["x", "y", "w"])
    options = InputOptions(drop_rows=1, weights="w")
    found = catalog_in_memory([frame, frame[["w", "y", "x"]], None], options)
    assert (found.columns, [item.rows for item in found.items]) == (("x", "y"), [4, 4, 0])
    rows = found.items[1].read(0, 4)
    assert_array_equal(np.column_stack([rows.values, rows.weights]), A[1:, :3])
    assert_array_equal(
        catalog_in_memory([B], InputOptions(columns="2-3")).items[0].read(0, 20).values, B[:, 2:4]
    )
