"""A study's own tables: groups that do not leak, missing labels, keys, and given splits."""

import os
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
from fixtures import catalog
from support import save_packed

from fvcli.encode.vectors import open_vectors
from fvcli.errors import FvError
from fvcli.io.item_table import ItemTable
from fvcli.io.read.files import Files
from fvcli.io.read.leaks import require_no_hidden_groups
from fvcli.io.read.options import LabelOptions
from fvcli.io.read.selection import choose_items, for_sides, select

PATIENT = np.arange(160) // 4
LABEL = np.random.default_rng(0).integers(2, size=40)[PATIENT]
SLIDES = [f"s{i}" for i in range(160)]


def write(path, **columns):
    lines = [columns, *zip(*columns.values(), strict=True)]
    Path(path).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def table_of(names, *labels, **options):
    return choose_items(Files(), ItemTable.of(names), LabelOptions(labels=labels, **options), False)[1]


def chosen(names, *patterns, **options):
    return [names[i] for i in select(Files(), names, patterns, LabelOptions(**options))]


@pytest.mark.parametrize("title", ["PatientID", "patient", "patient-id", "subject_id", "Case ID"])
def test_patients_are_known_by_their_title(title):
    write("t.csv", name=SLIDES, label=LABEL, **{title: PATIENT})
    assert table_of(SLIDES, "t.csv").groups == list(map(str, PATIENT))
    assert table_of(SLIDES, "t.csv", groups="none").groups is None


@pytest.mark.parametrize(
    "labels", [LABEL, (np.random.default_rng(1).normal(size=40) * 9)[PATIENT], PATIENT * 31]
)
@pytest.mark.parametrize("title", ["患者", "Tier Nr"])
def test_patients_are_known_by_what_they_hold(title, labels):
    write("t.csv", name=SLIDES, label=labels, site=PATIENT % 3, **{title: PATIENT + 100})
    with pytest.raises(FvError, match=f"(?s)column {title} .* 40 groups.*--groups none"):
        table_of(SLIDES, "t.csv")
    assert len(set(table_of(SLIDES, "t.csv", groups=title).groups)) == 40
    assert table_of(SLIDES, "t.csv", groups="none").groups is None


def test_cases_do_not_hide_their_patients():
    write("t.csv", name=SLIDES, label=LABEL, case_id=np.arange(160) // 2, who=PATIENT)
    with pytest.raises(FvError, match="--groups who"):
        table_of(SLIDES, "t.csv")
    write("t.csv", name=SLIDES, label=PATIENT // 10, case_id=np.arange(160), subtype=PATIENT // 5)
    assert len(set(table_of(SLIDES, "t.csv").groups)) == 160


def test_a_few_patients_of_two_classes_hide_nothing():
    write("t.csv", name=SLIDES, label=LABEL ^ (np.arange(160) % 50 == 3), who=PATIENT)
    with pytest.raises(FvError, match="--groups who"):
        table_of(SLIDES, "t.csv")


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_columns_are_not_taken_for_patients(seed):
    random = np.random.default_rng(seed)
    others = {f"age{i}": random.integers(20, 20 + 30 * (i + 1), size=160) for i in range(20)}
    for labels in (LABEL, random.random(160) < 0.04, PATIENT):
        write("t.csv", name=SLIDES, label=labels, code=[f"c{label}" for label in labels], **others)
        assert table_of(SLIDES, "t.csv").groups is None
    days = random.integers(300, size=160)
    write("t.csv", name=SLIDES, label=days, last_contact=days, months=days / 30.4)
    assert table_of(SLIDES, "t.csv").groups is None


def test_a_column_of_yes_and_no_is_no_group():
    write("t.csv", name=SLIDES, label=LABEL, patient=LABEL == 1)
    assert table_of(SLIDES, "t.csv").groups is None


def test_patients_in_the_input_itself():
    rows = np.random.default_rng(0).normal(size=(160, 3, 2))
    np.savez("x.npz", descriptors=rows, labels=LABEL, patient_id=PATIENT)
    write("x.csv", a=rows[:, 0, 0], PatientID=PATIENT, b=rows[:, 0, 1], y=LABEL)
    for found in (catalog("x.npz"), catalog("x.csv", label_column="y")):
        assert (found.groups, found.require(None)) == (list(map(str, PATIENT)), 2)
    assert catalog("x.csv", label_column="y", row_labels=True).columns == ("a", "b")

    np.savez("y.npz", descriptors=rows, labels=LABEL, wer=PATIENT)
    write("y.csv", a=rows[:, 0, 0], wer=PATIENT, b=rows[:, 0, 1], y=LABEL)
    for input, options in [
        ("y.npz", {}),
        ("y.csv", {"label_column": "y"}),
        ("y.csv", {"label_column": "y", "columns": "a,b"}),
    ]:
        with pytest.raises(FvError, match="--groups wer"):
            catalog(input, **options)
        found = catalog(input, groups="wer", **options)
        assert (len(set(found.groups)), found.require(None)) == (40, 2)
    write("t.csv", name=[f"y/{i}" for i in range(160)], label=LABEL)
    assert len(set(catalog("y.npz", labels=("t.csv",), groups="wer").groups)) == 40


def test_patients_beside_a_list_and_beside_vectors():
    cells = np.empty(3, object)
    cells[:] = [np.ones((2, rows)) for rows in (3, 4, 5)]
    scipy.io.savemat("x.mat", {"X": cells, "y": [0, 0, 1], "patient_id": [7, 7, 8]})
    found = catalog("x.mat", label_column="y")
    assert (found.labels, found.groups) == (["0", "0", "1"], ["7", "7", "8"])
    np.savez("v.npz", vectors=np.eye(3), labels=["a", "NA", "b"], PatientID=["p7", "P7", "8"])
    vectors = open_vectors(Files(), "v.npz")
    assert (vectors.labels, vectors.groups) == (["a", "", "b"], ["p7", "p7", "8"])


def test_spellings_of_one_patient_are_one_group():
    write("t.csv", name=SLIDES[:7], label="aabbccc", patient_id=["P7", "p7", "007", "7", "70", "NA", ""])
    assert table_of(SLIDES[:7], "t.csv").groups == ["P7", "P7", "007", "007", "70", "item s5", "item s6"]
    parts = [ItemTable.of(["a"], groups=["P07"]), ItemTable.of(["b"], groups=["p7"])]
    assert ItemTable.join(parts).groups == ["P07", "P07"]


def test_missing_labels_are_counted(caplog):
    cells = ["a", "NA", "#N/A", "nan", "None", "[Not Available]", "", "none"]
    write("t.csv", name=SLIDES[:8], label=cells)
    table = table_of(SLIDES[:8], "t.csv")
    assert (table.labels, table.labelled()) == (["a", *[""] * 6, "none"], [0, 7])
    assert "6 of 8 items have no label" in caplog.text
    assert table_of(SLIDES[:7], "t.csv", exact_labels=True).labels == cells[:7]
    np.savez("x.npz", descriptors=np.ones((3, 2, 2)), labels=[1, np.nan, 2])
    write("x.csv", x=[1, 2, 3], y=["1", "", "2"])
    assert catalog("x.npz").labels == catalog("x.csv", label_column="y").labels == ["1", "", "2"]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [("a\n\nb\n", ["a", "", "b"]), ('a\n""\nb\n', ["a", "", "b"]), ("a\nb\n\n", ["a", "b", ""])],
)
def test_an_empty_cell_shifts_no_label(cells, labels):
    Path("t.csv").write_text(f"diagnosis\n{cells}")
    with pytest.raises(FvError, match="--label-column diagnosis"):
        table_of(SLIDES[:3], "t.csv")
    assert table_of(SLIDES[:3], "t.csv", label_column="diagnosis").labels == labels


def test_two_usual_titles_are_an_error():
    write("t.csv", name=SLIDES[:2], category="ab", target="01")
    with pytest.raises(FvError, match="category and target"):
        table_of(SLIDES[:2], "t.csv")


def test_the_folder_of_a_file_of_many_items():
    for label in ("cat", "dog"):
        os.makedirs(f"d/{label}")
        np.save(f"d/{label}/v0.npy", np.ones((2, 3, 2)))
        np.save(f"{label}.npy", np.ones((2, 3, 2)))
    expected = ["cat", "cat", "dog", "dog"]
    assert catalog("d", folder_labels=True).labels == expected
    assert catalog("cat.npy", "dog.npy", folder_labels=True).labels == expected
    assert choose_items(Files(), catalog("d").table, LabelOptions(folder_labels=True))[1].labels == expected


def test_a_name_column_is_not_ignored():
    with pytest.raises(FvError, match="--item-column 1"):
        catalog(write("x.csv", y="ab", bag="12", x="34"), label_column="0", name_column="1")


def test_a_key_joins_replicates_to_their_patient():
    names = ["P1_a", "P1_b", "P2_a", "P10_a"]
    write("t.csv", who=["P2", "P1", "P10", "P3"], label="xyzz", set=["train", "Test", "test", "test"])
    table = table_of(names, "t.csv", key=r"(P\d+)_")
    assert (table.labels, table.groups) == (list("yyxz"), ["P1", "P1", "P2", "P10"])
    assert table_of(names, key=r"_(\w)").groups == list("abaa")
    assert chosen(names, "set=test", labels=("t.csv",), key=r"P\d+") == ["P1_a", "P1_b", "P10_a"]
    Path("some").write_text("P1\n")
    assert chosen(names, "@some", key=r"P\d+") == ["P1_a", "P1_b"]
    with pytest.raises(FvError, match="finds nothing in 'P2_a'"):
        table_of(names, "t.csv", key=r"(P1\d*)_")
    write("u.csv", who=["P1", "P1", "P2", "P10"], label="xyzz")
    with pytest.raises(FvError, match="lines 2 and 3"):
        table_of(names, "u.csv", key=r"P\d+")


def test_a_key_stays_whole_inside_other_groups():
    write("t.csv", name=["a_1", "a_2", "b_1", "c_1"], label="xxyy", patient_id="pqqr")
    assert table_of(["a_1", "a_2", "b_1", "c_1"], "t.csv", key="(.)_").groups == list("pppr")


def test_a_table_of_sides_leaves_the_labels_alone():
    stored = ItemTable.of(SLIDES[:3], labels=list("abc"))
    for others in ({}, {"age": "123", "site": "xyz"}):
        write("t.csv", name=SLIDES[:3], set=["train", "test", "train"], **others)
        options = LabelOptions(labels=("t.csv",), select=("set=train",))
        assert choose_items(Files(), stored, options)[1].labels == ["a", "c"]


def test_one_patient_for_all_the_items_of_a_file():
    for name in "ab":
        np.savez(f"{name}.npz", descriptors=np.ones((2, 3, 2)), patient_id=name)
    assert catalog(".").groups == list("aabb")


def test_a_glob_comes_before_a_value():
    write("t.csv", name=["k=0", "b"], label="xy", k=["1", "0.0"])
    assert chosen(["k=0", "b"], "k=0", labels=("t.csv",)) == ["k=0"]
    assert chosen(["k=0", "b"], "K=0", labels=("t.csv",)) == ["b"]
    with pytest.raises(FvError, match="Their values are '1', '0'"):
        chosen(["k=0", "b"], "k=2", labels=("t.csv",))


@pytest.mark.parametrize(
    "content",
    [
        ",train,val,test\n0,2,101.0,0.0\n1,1,,\n",
        ",train,val,test\n2,True,False,False\n1,True,False,False\n101,False,True,False\n0,False,False,True\n",
    ],
    ids=["names", "boolean"],
)
def test_clams_splits(content):
    names = ["0", "1", "2", "101"]
    Path("s.csv").write_text(content)
    sides = [chosen(names, f"@s.csv::{side}") for side in ("train", "val", "test")]
    assert sides == [["2", "1"], ["101"], ["0"]]
    with pytest.raises(FvError, match="@FILE::COLUMN"):
        chosen(names, "@s.csv")


@pytest.mark.parametrize(
    "content",
    [
        "c 3\na,1\n",
        "slide_id\nc 3\na,1\n",
        "# two\nc 3.svs\n\na,1\n",
        'who;slide\np;c 3\nq;"a,1"\n',
        '"c 3",x\n"a,1",y\n',
    ],
)
def test_lists_and_tables_of_names(content):
    Path("s").write_text(content)
    assert chosen(["a,1", "b", "c 3"], "@s") == ["c 3", "a,1"]


@pytest.mark.parametrize(
    "content", ["s999\ns1\n", "s999,x\ns1,y\n", "s999,0\ns1,1\n", "name,label\ns999,x\ns1,y\n"]
)
def test_a_listed_item_that_is_not_there(content):
    Path("s").write_text(content)
    with pytest.raises(FvError, match="no item is named 's999'"):
        chosen(SLIDES, "@s")


def test_panthers_splits_hold_their_own_labels():
    save_packed("x.h5", [np.ones((2, 2))] * 5, names=[f"p{i // 2}-DX{i}.9E9B7DB0-1CF1" for i in range(5)])
    names = catalog("x.h5").names
    write("train.csv", case_id=["p0", "p0"], slide_id=names[:2], censorship=[1.0, 1.0], days=[40.0, 40.0])
    write("test.csv", case_id=["p1", "p1"], slide_id=names[2:4], censorship=[0.0, ""], days=[7.5, 7.5])
    asked = LabelOptions(label_column="days", censored_column="censorship")
    options = for_sides(Files(), asked, ("@train.csv", "@test.csv"))
    table = catalog("x.h5", **vars(options)).table
    assert (table.labels, table.get("events")) == (["40", "40", "7.5", "7.5"], ["0", "0", "1", ""])
    assert (table.groups, table.labelled()) == (["p0", "p0", "p1", "p1"], [0, 1, 2])
    with pytest.raises(FvError, match="no label for 'p2-DX4"):
        catalog("x.h5", labels=("train.csv", "test.csv"), label_column="days")


def test_events_and_folds():
    write("t.csv", name=SLIDES[:3], time=[5, 6, 7], dead=["TRUE", "no", "NA"], fold=[0.0, 1, 1], state="abc")
    table = table_of(SLIDES[:3], "t.csv", label_column="time", event_column="dead", fold_column="fold")
    assert (table.get("events"), table.get("folds")) == (["1", "0", ""], ["0", "1", "1"])
    with pytest.raises(FvError, match="--event-column holds 'a'"):
        table_of(SLIDES[:3], "t.csv", label_column="time", event_column="state")


def test_tables_that_disagree():
    write("a.csv", name=SLIDES[:2], label="xy")
    write("b.csv", name=SLIDES[1:3], label="zz")
    with pytest.raises(FvError, match="differ in the labels of 's1'"):
        table_of(SLIDES[:3], "a.csv", "b.csv")


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["About this study"])
    sheet = book.create_sheet("Data")
    for line in [
        ["Cohort A"],
        [],
        ["Slide", "Grade", "PatientID"],
        [101, 2.0, 7],
        [102, None, 7],
        [103, "high", 8],
    ]:
        sheet.append(line)
    sheet.merge_cells("C4:C5")
    book.save("t.xlsx")
    names = ["101", "102", "103"]
    table = table_of(names, "t.xlsx")
    assert (table.labels, table.groups) == (["2", "", "high"], ["7", "7", "8"])
    assert chosen(names, "@t.xlsx::slide") == chosen(names, "@t.xlsx") == names
    book.copy_worksheet(sheet)
    book.save("u.xlsx")
    with pytest.raises(FvError, match="FILE::SHEET"):
        table_of(names, "u.xlsx")
    assert table_of(names, "u.xlsx::data") == table


@pytest.mark.parametrize("discordant", [6, 12])
@pytest.mark.parametrize("slide", [0, 3])
def test_discordant_slides_do_not_hide_the_patients(discordant, slide):
    labels = PATIENT % 2
    labels[slide : 4 * discordant : 4] ^= 1
    with pytest.raises(FvError, match="Spender puts the items in 40 groups"):
        require_no_hidden_groups([("Spender", [f"P{p}" for p in PATIENT])], list(map(str, labels)))


@pytest.mark.parametrize("items", [40, 160, 1000])
def test_columns_that_only_predict_the_label_are_no_groups(items):
    random = np.random.default_rng(0)
    for _ in range(20):
        risk = random.normal(size=items)
        labels = np.where(risk + random.normal(size=items) > 0, "ill", "well")  # the risk's AUC is 0.83
        columns = {
            "sex": risk > 0,
            "stage": np.digitize(risk, np.linspace(-1.5, 1.5, 9)),
            "age": np.round(60 + 12 * risk).astype(int),
            "site": random.integers(30, size=items),
        }
        cells = [(title, list(map(str, column))) for title, column in columns.items()]
        require_no_hidden_groups(cells, list(labels))
