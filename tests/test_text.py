"""Tables and label files as people save them."""

import os
from pathlib import Path

import numpy as np
import pytest
from fixtures import catalog
from numpy.testing import assert_array_equal
from support import read, save_hdf5

from fvcli.errors import FvError
from fvcli.io import text as text_files
from fvcli.io.formats.text_table import Parser

TABLES = {
    "plain": "1.5,2\n3,-4\n5,6e1\n",
    "header": "x,y\n1.5,2\n3,-4\n5,60",
    "windows": "\ufeffx,y\r\n1.5,2\r\n3,-4\r\n5,60\r\n",
    "old mac": "x,y\r1.5,2\r3,-4\r5,60\r",
    "tabs": "x 1\ty 2\n1.5\t2\n3\t-4\n5\t60\n",
    "units": "mass [10^3 kg],ratio [-]\n1.5,2\n3,-4\n5,60\n",
    "aligned": "  x    y\n  1.5  2\n  3   -4\n  5   60\n",
    "decimal commas": "sep=;\nx;y\n1,5;2\n3;-4\n5;60\n",
    "quoted": '"x","y"\n"1.5","2"\n"3", "-4"\n"5","60"\n',
    "title and gaps": "Survey of 2024,\n,\nx,y\n1.5,2\n\n3,-4\n,\n5,60\n,\n",
    "title of two words": "Survey 2024\nx y\n1.5 2\n3 -4\n5 60\n",
    "trailing separator": "x,y,\n1.5,2,\n3,-4,\n5,60,\n",
    "empty first column": ",x,y\n,1.5,2\n,3,-4\n,5,60\n",
    "savetxt": "# made today\n# x y\n1.5 2\n3 -4\n# more\n5 60\n",
    "pandas": ",0,1\n0,1.5,2\n1,3,-4\n2,5,60\n",
    "write.csv": '"","x","y"\n"1",1.5,2\n"2",3,-4\n"3",5,60\n',
    "write.table": '"x" "y"\n"1" 1.5 2\n"2" 3 -4\n"3" 5 60\n',
    "two files joined": "x,y\n1.5,2\nx,y\n3,-4\n5,60\n",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables(text):
    Path("t.csv").write_bytes(text.encode())
    assert_array_equal(read("t.csv")["t"], [[1.5, 2], [3, -4], [5, 60]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NA,2\n3,4\n5,6\n", "row 0 .line 1., column 0, is 'NA'"),
        ("NA\n3\n5\n", "row 0 .line 1."),
        ("1.5\n3,4\n5,6\n", "row 0 .line 1., column 1, is empty"),
        ("x,y\n1,2\n3,\n5,6\n", "row 1 .line 3., column y, is empty"),
        ("x,y\n1,2\n3,4,5\n5,6\n", "3 cells, not 2"),
        ("x,y\n1,a\n3,b\n", "--label-column y"),
        ("x;y\n1,250;2\n3;4\n", "thousands or decimals"),
        ("x\n1,5\n2,25\n", "decimal comma"),
        ("0,1,2\n0.5,0.1,0.2\n", "header or data"),
        ("x,y\n1,2\nnan,4\n", "row 1 is NaN"),
        ("x,y\na,b\n", "no numbers"),
        ("x,y\n#DIV/0!,2\n3,4\n", "row 0 .line 2., column x, is '#DIV/0!'"),
        ("x\n####\n3\n", "row 0 .line 2."),
        ("x,y\n1,\n3,\n", "column y, is empty"),
        ("a,b\n10,NA\nNA,NA\n1,2\n3,5\n", "line 2"),
        ("a,b\n10,oops\nagain,oops\n1,2\n", "line 2"),
        ("a,b,c\noops\n1,2,3\n4,5,6\n", "line 2"),
        ("a,b\ncm,cm\n1,2\n", "line 2"),
        ("0,1\n0.5,0.1\n", "--header 0"),
        ("0,1,2\n4,5,6\n", "--header 0"),
        ("0\n0.5\n1.5\n", "--header 0"),
        ("mass;len\n1.250;2,5\n980;3,5\n2.400;1,5\n", "line 2.*\n.*thousands or decimals"),
        ("x,y\n1_0,2\n3,4\n", "'1_0', not a number"),
        (",1.5,2\n" * 300 + "7,1.5,2\n", "line 301. has 3 cells, not 2"),
        ("1,2,note\n3,4\n5,6\n", "3 cells, not 2"),
    ],
    ids=lambda text: text[:30],
)
def test_a_table_in_doubt_names_the_cause(text, cause):
    Path("t.csv").write_text(text)
    with pytest.raises(FvError, match=cause):
        read("t.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named(encoding):
    Path("t.csv").write_text("größe,y\n1,2\n", encoding)
    with pytest.raises(FvError, match="UTF-8"):
        read("t.csv")


def test_columns_by_name_in_any_case_or_by_number():
    Path("t.csv").write_text("id,Petal Length,width\na,1,2\nb,3,4\n")
    assert_array_equal(read("t.csv", columns="2, petal length")["t"], [[2, 1], [4, 3]])


def test_the_headers_line_can_be_given():
    Path("t.csv").write_text("0,1\n2,3\n")
    assert_array_equal(read("t.csv", header=0)["t"], [[0, 1], [2, 3]])
    assert_array_equal(read("t.csv", header=1)["t"], [[2, 3]])
    Path("u.csv").write_text("0,1,kind\n2,3,a\n")
    assert_array_equal(read("u.csv", label_column="kind")["u/0"], [[2, 3]])


def test_tidy_tables_are_parsed_once_and_in_bulk(monkeypatch):
    values = np.random.default_rng(0).normal(size=(40, 3))
    for i in range(30):
        rows = (f'{x!r},"a, b",{y!r},p{i},{z!r},\n' for x, y, z in values.tolist())
        Path(f"{i}.csv").write_text("x,kind,y,who,z,\n" + "".join(rows))
    parsed = []
    real = Parser.parse_tidy
    monkeypatch.setattr(
        Parser, "parse_tidy", lambda parser, block: parsed.extend(block.splitlines()) or real(parser, block)
    )
    monkeypatch.setattr(Parser, "parse_cells", None)
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 1000)
    found = catalog(".", label_column="kind", groups="who")
    assert_array_equal([item.read(0, 1).values[0] for item in found.items], np.tile(values, (30, 1)))
    assert (found.labels[-1], found.groups[-1], len(parsed)) == ("a, b", "p29", 30 * 40)


def numbered(table, **options):
    """The catalog of the items 0 to 2, labelled by `table`."""
    os.makedirs("d", exist_ok=True)
    for i in range(3):
        np.save(f"d/{i}.npy", np.ones((2, 2)))
    Path("labels").write_text(table)
    return catalog("d", labels=("labels",), **options)


def test_row_numbers_are_not_taken_for_names():
    assert numbered(",image_id,label\n0,2,c\n1,0,a\n2,1,b\n").labels == ["a", "b", "c"]
    assert numbered("fold,file,label\n0,2.jpg,c\n1,0.jpg,a\n0,1.jpg,b\n").labels == ["a", "b", "c"]
    two_could_be = "id,filename,label\n0,2.jpg,c\n1,0.jpg,a\n2,1.jpg,b\n"
    assert numbered(two_could_be, name_column="filename").labels == ["a", "b", "c"]
    for table in (two_could_be, "id,path,label\n0,x/2.jpg,c\n1,x/0.jpg,a\n2,x/1.jpg,b\n"):
        with pytest.raises(FvError, match="--name-column"):
            numbered(table)


def test_a_name_matches_with_or_without_its_suffix():
    save_hdf5("x.h5", {name: np.ones((2, 2)) for name in ("a/b.jpg", "slide.01", "slide.02")})
    Path("labels").write_text("a/b,x\nslide.01.svs,y\nslide.02,z\nslide,other\n")
    assert catalog("x.h5", labels=("labels",)).labels == ["x", "y", "z"]


def test_a_wide_label_table_with_groups():
    table = "case_id,slide,site,Grade\np,0,n,low\np,1,s,high\nq,2,s,low\n"
    found = numbered(table, label_column="grade")
    assert (found.labels, found.groups) == (["low", "high", "low"], ["p", "p", "q"])
    assert numbered(table, label_column="3", groups="site").groups == ["n", "s", "s"]


def test_labels_from_an_array():
    np.save("x.npy", np.ones((3, 2, 2)))
    np.save("y.npy", [2.0, 1.0, 2.0])
    np.save("z.npy", ["dz", "dZ", "dz"])
    np.save("one_hot.npy", np.eye(3))
    assert catalog("x.npy", labels=("y.npy",)).labels == ["2", "1", "2"]
    assert catalog("x.npy", labels=("z.npy",), exact_labels=True).labels == ["dz", "dZ", "dz"]
    for name, cause in {"z.npy": "--exact-labels", "one_hot.npy": "not one list"}.items():
        with pytest.raises(FvError, match=cause):
            catalog("x.npy", labels=(name,))


def labels(text, input="x.h5"):
    save_hdf5("x.h5", {name: np.ones((2, 2)) for name in ("im1", "im 2", "im10")})
    np.save("x.npy", np.ones((3, 2, 2)))
    Path("labels").write_bytes(text.encode())
    found = catalog(input, labels=("labels",))
    return dict(zip(found.names, found.labels, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "im10,big cat\nim1,dog\nim 2,1\n",
        "\ufeffName;Label\r\nim1 ; dog\r\n\r\nim10;big cat\r\nim 2;1.0\r\nunused;x\r\n",
        "Labels for March\n\nclass\tfile\ndog\tim1\n1\tim 2\nbig cat\tim10\n",
        "fold,slide_id,label\n0,im1,dog\n1,im 2,1\n0,im10,big cat\n",
        ",name,label\n0,im1,dog\n1,im 2,1\n2,im10,big cat\n",
        'im1 dog\n"im 2" 1\nim10 "big cat"\n',
    ],
)
def test_label_tables(text):
    assert labels(text) == {"im1": "dog", "im 2": "1", "im10": "big cat"}


@pytest.mark.parametrize(
    "text", ["b\nliving room\nb\n", "Label\r\nb\r\nliving room\r\n\r\nb\r\n\r\n", 'b,\n"living room",\nb,\n']
)
def test_one_label_a_line(text):
    assert labels(text, "x.npy") == {"x/0": "b", "x/1": "living room", "x/2": "b"}


def test_accents_match_however_they_are_stored():
    np.save("cafe\u0301.npy", np.ones((2, 2, 2)))
    found = labels("caf\u00e9/0,\u00e9\ncafe\u0301/1,e\u0301\n", "cafe\u0301.npy")
    assert list(found.values()) == ["\u00e9", "\u00e9"]


def test_numbers_as_savetxt_writes_them():
    assert list(labels("1.000000000000000000e+00\n2.0\n007\n", "x.npy").values()) == ["1", "2", "007"]


@pytest.mark.parametrize(
    ("text", "input", "cause"),
    [
        ("im1,a\nim10,b\n", "x.h5", "no label for 'im 2'"),
        ("im1,a\nim10,b\nim 2,a\nim1,a\n", "x.h5", "line 4 repeats the name 'im1'"),
        ("im1,a,p\nim10,b,q\nim 2,a,r\n", "x.h5", "none is headed `label`"),
        ("a\nb\na\n", "x.h5", "fvcli sorted these items"),
        ("im1,cat\nim10,Cat\nim 2,dog\n", "x.h5", "differ only in case"),
        ("a\nb\n", "x.npy", "2 labels for 3 items"),
        ("label\na\nb\n", "x.npy", "2 labels for 3 items"),
    ],
)
def test_labels_in_doubt_name_the_cause(text, input, cause):
    with pytest.raises(FvError, match=cause):
        labels(text, input)
