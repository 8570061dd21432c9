import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from support import SAMPLE, fails, load, report, run, save_packed

from fvcli.learn import compare
from fvcli.learn.losses import Logistic
from fvcli.learn.splits import few_shots, stratified_folds
from fvcli.learn.targets import Targets


def results(*arguments):
    run("evaluate", *arguments, "-o results.json")
    return {result["recipe"]: result for result in json.loads(Path("results.json").read_text())["results"]}


@pytest.fixture
def spreads():
    """Two classes with one mean and two variances: a Fisher vector sees them, and the mean cannot."""
    labels = np.arange(40) % 2
    items = np.random.default_rng(0).normal(0, 1 + labels[:, None, None], (40, 30, 3))
    items -= items.mean(axis=1, keepdims=True) + np.random.default_rng(1).normal(0, 0.1, (40, 1, 3))
    save_packed("my data.h5", list(items), names=[f"{'ab'[c]}/{i}.png" for i, c in enumerate(labels)])
    return Path("my data.h5")


def test_the_table_and_its_best_line_saved(spreads):
    tried = "-k 2 --parts=variances --balance"
    options = f"--folder-labels --shots 2 --repeats 2 --try '{tried}'"
    printed = run("evaluate", spreads, options, "--save best.h5").stdout
    header, default, mean, best, _, method, _ = printed.splitlines()
    assert header.split() == ["recipe", "accuracy", "balanced", "AUC"]
    assert default.startswith("default ")
    assert float(mean.split()[1]) < 70
    assert best.startswith(f"{tried}  100.0 ± 0.0")
    assert "40 items in 2 classes, 2 splits that train on 2 a class" in method
    found = report("evaluate", spreads, options, "--json")
    (line,) = [result for result in found["results"] if result["recipe"] == found["best"]]
    for command in line["commands"]:
        run(command.removeprefix("fvcli"))
    saved, by_hand = load("best.h5"), load("classifier.h5")
    assert saved.keys() == by_hand.keys()
    for key in saved:
        np.testing.assert_array_equal(saved[key], by_hand[key])


def test_each_split_fits_on_its_own_items_and_recipes_share_the_fit(spreads, monkeypatch):
    fits, tested = [], []
    fit, scores = compare.Fit.of, compare.head_scores
    monkeypatch.setattr(compare.Fit, "of", lambda c, o, *rest: fits.append((o, c.names)) or fit(c, o, *rest))
    monkeypatch.setattr(compare, "head_scores", lambda h, v, m: tested.append(v.names) or scores(h, v, m))
    found = results(spreads, "--folder-labels --threads 1 --folds 2 --try '--power 1' --try '--preset vlad'")
    assert list(found) == ["default", "mean", "--power 1", "--preset vlad"]
    first, second = (set(names) for options, names in fits if options.components is None)
    assert set(tested[0]) == set(tested[2]) == second
    assert len(first) == 20
    assert not first & second
    assert set(found["mean"]["standard_errors"]) == {"accuracy", "balanced_accuracy", "auc"}


def test_patients_are_kept_apart():
    random = np.random.default_rng(0)
    patients = np.arange(40).repeat(4)
    items = random.normal(random.normal(0, 3, (40, 1, 60))[patients], 1, (160, 2, 60))
    save_packed("x.h5", list(items))
    lines = [f"x/{i},{patient % 2},P{patient},{i}" for i, patient in enumerate(patients)]
    Path("y.csv").write_text("\n".join(["slide_id,grade,case_id,own", *lines]))
    honest = results("x.h5 --labels y.csv --label-column grade --folds 2")
    assert max(result["accuracy"] for result in honest.values()) < 0.7
    assert 0.2 < honest["default"]["group_auc"] < 0.8
    leaky = results("x.h5 --labels y.csv --label-column grade --folds 2 --groups own")
    assert leaky["mean"]["accuracy"] > 0.8


@pytest.mark.parametrize("seed", range(20))
def test_splits_are_stratified_and_keep_groups_whole(seed):
    random = np.random.default_rng(seed)
    groups = np.arange(60).repeat(random.integers(1, 2 + seed % 4, 60))
    classes = np.minimum(groups // 6, 2)
    targets = Targets(Logistic.of(list(map(str, classes))), groups)
    folds = stratified_folds(targets, 5, random)
    assert sorted(np.concatenate([split.test for split in folds])) == list(range(len(groups)))
    shots = few_shots(targets, 3, random)
    assert np.bincount(classes[shots.train]).tolist() == [3, 3, 3]
    for split in [*folds, shots]:
        assert not set(groups[split.train]) & set(groups[split.test])
        assert set(classes[split.test]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("options", "saying", "status"),
    [
        ("", "--folder-labels", 1),
        ("--folder-labels --shots 20", "leaves no item", 1),
        ("--folder-labels --folds 21", "too few for 21 folds", 1),
        ("--folder-labels --folds 2 --shots 2", "two ways", 2),
        ("--folder-labels --try '--threads 2'", "--threads", 2),
        ("--folder-labels --try '--preset vlad --parts weights'", "no parts", 2),
        ("--folder-labels --try '\"'", "quotation", 2),
        ("--truth pairs.txt", "goes with one kernel", 2),
    ],
)
def test_refusals(spreads, options, saying, status):
    fails("evaluate", spreads, options, saying=saying, status=status)


def test_a_square_kernel_by_its_labels(vectors):
    run("kernel", vectors, "-o k.h5")
    kernel = load("k.h5")["kernel"]
    labels = np.array(load(SAMPLE)["labels"])
    others = ~np.eye(108, dtype=bool)
    right = (labels[:, None] == labels)[others].reshape(108, 107)
    scores = kernel[others].reshape(108, 107)
    (found,) = results("k.h5").values()
    assert found["map"] == pytest.approx(np.mean(list(map(average_precision_score, right, scores))), abs=1e-5)
    assert found["recall"]["1"] == right[range(108), scores.argmax(axis=1)].mean()
    run("kernel", vectors, "--top 11 -o n.h5")
    assert results("n.h5")["n.h5"]["recall"] == found["recall"]


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_neighbours_by_pairs(separator):
    np.save("q.npy", [[1.0, 0], [0, 1], [1, 1]])
    np.save("r.npy", [[6.0, 1], [5, 2], [4, 3], [3, 4], [2, 5], [1, 6]])
    pairs = [("query", "answer"), ("q/0", "r/0"), ("q/0", "r/2"), ("q/1", "r/0")]
    Path("truth.txt").write_text("".join(f"{separator.join(pair)}\r\n" for pair in pairs))
    run("kernel q.npy r.npy -o k.h5")
    messages = run("evaluate k.h5 --truth truth.txt -o table.txt").stderr
    assert "1 queries have no right answer" in messages
    assert "1 lines do not name" in messages
    assert Path("table.txt").read_text().split()[-5:] == ["2", "50.0%", "50.0%", "50.0%", "100.0%"]
    run("kernel q.npy r.npy --top 5 -o n.h5")
    (found,) = results("n.h5 --truth truth.txt").values()
    assert found["map"] == pytest.approx((1 + 2 / 3) / 2 / 2)
    assert found["recall"] == {"1": 0.5, "5": 0.5, "10": None}
    fails("evaluate k.h5", saying="--truth")
    fails("evaluate k.h5 --shots 2", saying="not for a kernel", status=2)
