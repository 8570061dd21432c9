"""evaluate and predict on studies as they come: given splits, missing labels, copies and survival."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import r2_score
from support import SAMPLE, fails, load, report, run, save_packed

from fvcli.engine.contents import Contents
from fvcli.learn.targets import joined_groups

NAMES = [f"s{i}" for i in range(40)]


def write_table(path, **columns):
    with open(path, "w") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def read_table(path):
    return {row["name"]: row for row in csv.DictReader(Path(path).read_text().splitlines())}


def evaluated(*arguments):
    found = report("evaluate", *arguments, "--json")
    return found | {result["recipe"]: result for result in found["results"]}


@pytest.fixture
def spreads():
    """Each item's rows have a spread of their own, which a Fisher vector sees and the mean cannot."""
    random = np.random.default_rng(0)
    spreads = random.permutation(np.linspace(1, 3, 40))
    save_packed("x.h5", list(random.normal(0, spreads[:, None, None], (40, 6, 24))), names=NAMES)
    return spreads


@pytest.fixture
def patients():
    """40 patients of 4 nearly equal slides, with random labels."""
    random = np.random.default_rng(0)
    patients = np.arange(40).repeat(4)
    np.save("x.npy", random.normal(size=(40, 200))[patients] + random.normal(0, 0.1, (160, 200)))
    names = [f"x/{i}" for i in range(160)]
    write_table("y.csv", name=names, label=patients % 2, case_id=[f"P{p}" for p in patients])
    return patients


def test_a_regression_with_its_predictions_and_its_saved_pipeline(spreads):
    write_table("y.csv", name=NAMES, age=10 * spreads, fold=np.arange(40) % 2)
    options = "--labels y.csv --label-column age"
    found = evaluated("x.h5", options, "--regression --fold-column fold --predictions p.csv --save r.h5")
    assert found["default"]["r2"] > 0.8 > 0.2 > found["mean"]["r2"]
    assert set(found["mean"]["standard_errors"]) == {"r2", "spearman", "rmse"}
    predictions = np.array([float(read_table("p.csv")[name]["prediction"]) for name in NAMES])
    by_fold = [r2_score(10 * spreads[fold::2], predictions[fold::2]) for fold in (0, 1)]
    assert found["default"]["r2"] == pytest.approx(np.mean(by_fold))
    run("predict x.h5 -m r.h5 -o again.csv")
    assert (
        r2_score(10 * spreads, [float(row["prediction"]) for row in read_table("again.csv").values()]) > 0.8
    )


def test_survival_from_a_table_for_each_side(spreads):
    days = np.round(1000 / spreads**2)
    censored = [float(i % 4 == 0) for i in range(40)]
    censored[1] = ""
    for path, side in {"train.csv": slice(0, 26), "test.csv": slice(26, 39)}.items():
        write_table(
            path, case_id=range(40)[side], slide_id=NAMES[side], days=days[side], censorship=censored[side]
        )
    options = "x.h5 --label-column days --censored-column censorship"
    found = evaluated(options, "--train @train.csv --test @test.csv --save r.h5")
    assert found["default"]["c_index"] > 0.85
    assert "38 items with 28 events, 1 given split that trains on 25 and tests 13" in found["method"]
    assert found["left_out"]["unlabelled"] == 1
    for command in found["default"]["commands"]:
        run(command.removeprefix("fvcli"))
    for path in ("r.h5", "regressor.h5"):
        with h5py.File(path) as file:
            assert file.attrs["loss"] == "cox"
    assert "c-index" in run("evaluate", options, "--labels train.csv --select @train.csv --folds 2").stdout


def test_a_given_split_trains_on_its_own_side_alone(spreads):
    sides = ["train"] * 24 + ["test"] * 12 + ["val"] * 4
    write_table("y.csv", name=NAMES, label=(spreads > 2).astype(int), set=sides)
    found = evaluated("x.h5 --labels y.csv --train set=train --test set=test --predictions p.csv")
    run("fit-gmm x.h5 --labels y.csv --select set=train -o m.h5")
    run("encode x.h5 --labels y.csv -m m.h5 -o v.h5")
    run("fit-classifier v.h5 --labels y.csv --select set=train -o c.h5")
    figures = report("predict v.h5 --labels y.csv --select set=test -m c.h5 --json -o q.csv")
    assert Path("p.csv").read_text().splitlines()[0] == "name,label,p_0,p_1"
    ours, theirs = read_table("p.csv"), read_table("q.csv")
    assert list(ours) == NAMES[24:36]
    assert_allclose(*([float(row["p_1"]) for row in table.values()] for table in (ours, theirs)), atol=1e-6)
    assert figures["items"] == 12
    assert figures["auc"] == found["default"]["auc"]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("--train 's?' --test 's[0-9]*'", "both take 's0'"),
        ("--train 's?' --test 's1?'", "1 of the groups on both sides: 'P3'"),
        ("--fold-column fold", "of the groups on both sides"),
        ("--fold-column blank --groups none", "no fold is given for 's0'"),
        ("--train label=0 --test label=1 --groups none", "class '1' has 0 items"),
    ],
)
def test_a_given_split_that_leaks_or_cannot_train_is_refused(spreads, options, saying):
    places = np.arange(40)
    groups = [f"P{place // 3}" for place in places]
    write_table(
        "y.csv", name=NAMES, label=places % 2, case_id=groups, fold=places % 4, blank=["", *places[1:] % 3]
    )
    fails("evaluate x.h5 --labels y.csv", options, saying=saying)


def test_copies_stay_on_one_side():
    """Random labels, so only a copy on the other side can predict."""
    originals = list(np.random.default_rng(0).normal(size=(40, 2, 100)))
    labels = [str(i % 2) for i in range(40)]
    save_packed("x.h5", originals * 2, names=NAMES + [f"t{i}" for i in range(40)], labels=labels * 2)
    found = evaluated("x.h5 --folds 4")
    assert max(found["default"]["accuracy"], found["mean"]["accuracy"]) < 0.7
    assert "80 items in 2 classes and 40 groups" in found["method"]
    given = evaluated("x.h5 --train 's[12]?' --test 't*'")
    assert given["left_out"]["copies"] == 20

    run("fit-gmm x.h5 -k 2 -o m.h5")
    run("encode x.h5 -m m.h5 -o v.h5")
    assert evaluated("v.h5")["default"]["accuracy"] < 0.7
    assert "80 items in 2 classes and 40 groups" in run("fit-classifier v.h5").stderr
    run("fit-classifier v.h5 --select 's[12]?' -o c.h5")
    assert report("predict v.h5 --select 't*' -m c.h5 --json")["items"] == 20


def test_rows_that_merely_tie_do_not_wreck_the_folds():
    flags = np.random.default_rng(0).integers(2, size=(200, 2))
    np.savetxt("x.csv", np.column_stack([flags[:, 0] & flags[:, 1], flags]), "%d", ",")
    found = evaluated("x.csv --label-column 0 --layout BD")
    assert found["method"] == "200 items in 2 classes, 5 folds"
    assert found["mean"]["accuracy"] == 1


def test_a_copy_joins_two_patients():
    copies = Contents([1, 2, 2, 3, 4, 5], np.zeros(6, bool)).copies()
    assert joined_groups(["a", "a", "b", "b", "", ""], copies).tolist() == [0, 0, 0, 0, 4, 5]


def test_predict_leaves_out_the_groups_that_training_saw(patients):
    write_table("train.csv", name=[f"x/{i}" for i in range(0, 80, 2)])
    run("fit-classifier x.npy --labels y.csv --select @train.csv::name -o c.h5")
    Path("y.csv").write_text(Path("y.csv").read_text().replace(",P", ",p0"))
    done = run("predict x.npy --labels y.csv -m c.h5 -o p.csv")
    assert "80 items of 20 groups that training saw" in done.stderr
    assert len(read_table("p.csv")) == 160
    figures = report("predict x.npy --labels y.csv -m c.h5 --json")
    assert figures["items"] == 80
    assert figures["accuracy"] < 0.75
    nothing = report("predict x.npy --labels y.csv --select 'x/[1-7][13579]' -m c.h5 --json")
    assert (nothing["items"], nothing["accuracy"]) == (0, None)
    write_table("bare.csv", name=[f"x/{i}" for i in range(160)], label=patients % 2)
    assert "training had groups" in run("predict x.npy --labels bare.csv -m c.h5 --json -o f.json").stderr
    assert json.loads(Path("f.json").read_text())["items"] == 120


def test_missing_labels_and_empty_items_take_no_part():
    random = np.random.default_rng(0)
    items = [random.normal(3 * (i % 2), 1, (0 if i == 5 else 20, 2)) for i in range(40)]
    save_packed("x.h5", items, names=NAMES)
    write_table("y.csv", name=NAMES, label=["NA", "", "#N/A", *("ab"[i % 2] for i in range(3, 40))])
    found = evaluated("x.h5 --labels y.csv --folds 2")
    assert (
        found["method"]
        == "36 items in 2 classes, 2 folds, leaving out 3 with no label and 1 with no descriptors"
    )
    run("fit-gmm x.h5 -k 2 -o m.h5")
    run("encode x.h5 --labels y.csv -m m.h5 -o v.h5")
    assert (
        "16 items in 2 classes, leaving out 3"
        in run("fit-classifier v.h5 --select 's?' --select 's1?' -o c.h5").stderr
    )
    figures = report("predict v.h5 -m c.h5 --json -o p.csv")
    assert (figures["items"], figures["left_out"]) == (20, {"unlabelled": 3, "empty": 1, "seen": 16})
    predictions = read_table("p.csv")
    assert predictions["s0"]["label"] == "a"
    assert predictions["s5"] == {"name": "s5", "label": "", "p_a": "", "p_b": ""}


def test_the_default_is_as_good_as_the_mean_on_a_small_table():
    values, labels = load_breast_cancer(return_X_y=True)
    np.savetxt("x.csv", np.column_stack([labels, values]), "%.8g", ",")
    found = evaluated("x.csv --label-column 0 --layout BD")
    assert found["default"]["accuracy"] >= found["mean"]["accuracy"] > 0.94


def test_vectors_and_codes_are_evaluated(vectors):
    run("reduce", vectors, "--type int8 -o codes.h5")
    for path in (vectors, "codes.h5"):
        found = evaluated(path, "--train 'train/*' --test 'test/*' --try '-C 1'")
        assert [result["recipe"] for result in found["results"]] == ["default", "-C 1"]
        assert found["default"]["accuracy"] > 0.95
    fails("evaluate", vectors, "--try '-k 4'", saying="needs descriptors", status=2)


def test_a_matrix_from_elsewhere_is_evaluated_as_vectors(patients):
    assert evaluated("x.npy --labels y.csv")["default"]["accuracy"] < 0.7
    assert evaluated("x.npy --labels y.csv --groups none")["default"]["accuracy"] > 0.95


def test_a_search_saves_the_vectors_of_its_references(spreads):
    Path("truth.txt").write_text("".join(f"s{i} s1{i}\n" for i in range(10)))
    run("evaluate x.h5 --truth truth.txt --train 's[123]?' --test 's?' --save references.h5")
    assert load("references.h5")["names"] == NAMES[10:]
    run("kernel x.h5 references.h5 --top 1 -o nearest.h5")


def test_any_number_of_threads_gives_the_same_bytes(spreads):
    write_table("y.csv", name=NAMES, label=(spreads > 2).astype(int))
    written = set()
    for threads in (1, 5):
        run(f"evaluate x.h5 --labels y.csv --threads {threads} -o e.json --save c.h5 --predictions p.csv")
        written.add(tuple(Path(name).read_bytes() for name in ("e.json", "c.h5", "p.csv")))
    assert len(written) == 1


def test_save_gives_no_figure_but_the_tables():
    """The folds that choose C share one mixture, so their figure would contradict it."""
    select = "--select 'train/*-[0-3]' --folds 2 --try '-k 64'"
    done = run("evaluate", SAMPLE, select, "--save c.h5")
    assert "12 items in 3 classes: C =" in done.stderr
    assert "cross-validated" not in done.stderr
    assert "commonest" not in done.stderr
    assert "cross_validated" not in run("info c.h5 --json").stdout
    assert report("predict", SAMPLE, "--select 'test/*' -m c.h5 --json")["accuracy"] > 0.9


@pytest.mark.parametrize("shards", [0, 2])
def test_mles_classes_are_not_scored_on_what_they_saw(shards):
    items = list(np.random.default_rng(0).normal(size=(40, 20, 4)))
    items[30] = items[1]
    items[31] = items[31][:0]
    save_packed("x.h5", items, names=NAMES)
    write_table("y.csv", name=NAMES, label=np.arange(40) // 4 % 2, case_id=np.arange(40) // 4)
    training = "mle x.h5 --labels y.csv --select 's[0-9]'"  # two patients, and half of a third
    for shard in range(shards):
        run(training, f"--shard {shard}/{shards} -o part{shard}.h5")
    run("merge part0.h5 part1.h5" if shards else training, "-o m.h5")
    figures = report("predict x.h5 --labels y.csv -m m.h5 --json")
    assert (figures["items"], figures["left_out"]) == (26, {"unlabelled": 0, "empty": 1, "seen": 13})
    assert report("predict x.h5 --labels y.csv --groups none -m m.h5 --json")["left_out"]["seen"] == 11


@pytest.mark.parametrize("option", ["--save", "--predictions"])
def test_an_error_names_the_option_of_its_output(spreads, option):
    write_table("y.csv", name=NAMES, label=np.arange(40) % 2)
    taken = "x.h5" if option == "--save" else "y.csv"
    fails("evaluate x.h5 --labels y.csv", option, taken, saying=f"another name with {option}")
    assert "--format" not in fails("evaluate x.h5 --labels y.csv", option, "r.pkl", saying=option, status=2)


def test_coxs_figures_ask_for_the_events(patients):
    write_table("t.csv", name=[f"x/{i}" for i in range(160)], days=np.arange(1, 161), dead=patients % 2)
    labels = "--labels t.csv --label-column days"
    run("fit-regressor x.npy", labels, "--event-column dead -C 1 -o r.h5")
    fails("predict x.npy", labels, "-m r.h5 --json", saying="Add --event-column or --censored-column.")


@pytest.mark.parametrize("groups", ["", "--groups patient_id"])
def test_mle_knows_the_patients_of_labelled_rows(groups):
    random = np.random.default_rng(0)
    for path, first in {"train.csv": 0, "test.csv": 15}.items():
        patients = first + np.arange(200) // 10
        write_table(path, patient_id=patients, y=patients % 2, u=random.normal(size=200))
    run("mle train.csv --label-column y", groups, "-o m.h5")
    figures = report("predict test.csv --label-column y", groups, "-m m.h5 --json")
    assert (figures["items"], figures["left_out"]["seen"]) == (150, 50)
