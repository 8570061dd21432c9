import csv
import json
import re
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from support import SAMPLE, fails, load, run, save_packed


def predict(*arguments):
    messages = run("predict", *arguments, "-o predictions.csv").stderr
    header, *rows = csv.reader(Path("predictions.csv").read_text().splitlines())
    return header, np.array(rows), messages


@pytest.mark.parametrize("length", [3, 200])  # solved on the vectors, and on their kernel
def test_it_equals_the_dual_form(length):
    random = np.random.default_rng(0)
    y = np.where(np.arange(30) % 3, 1, -1)
    train, test = random.normal(y[:, None] / length, 1, (30, length)), random.normal(size=(5, length))
    np.save("train.npy", train)
    np.save("test.npy", test)
    np.savetxt("y.txt", y, "%d")
    run("fit-classifier train.npy --labels y.txt -C 0.5")

    def conditions(solution):
        b, lambdas = solution[0], solution[1:]
        margins = y * (b + train @ train.T @ (lambdas * y))
        return [lambdas @ y, *(lambdas - 0.5 * special.expit(-margins))]

    b, *lambdas = optimize.fsolve(conditions, np.zeros(31))
    header, rows, _ = predict("test.npy -m train.classifier.h5")
    assert header == ["name", "label", "p_-1", "p_1"]
    assert_allclose(rows[:, 3].astype(float), special.expit(b + test @ train.T @ (lambdas * y)), atol=1e-5)


def test_many_classes_match_scikit_learn(vectors):
    run("fit-classifier", vectors, "--select 'train/*' -C 10 -o c.h5")
    stored = load(vectors)
    theirs = LogisticRegression(C=10, tol=1e-10).fit(
        stored["vectors"][:54].astype(float), stored["labels"][:54]
    )
    _, rows, _ = predict(vectors, "--select 'test/*' -m c.h5")
    assert_allclose(rows[:, 2:].astype(float), theirs.predict_proba(stored["vectors"][54:]), atol=1e-5)


def test_columns_of_very_different_scales_reach_the_optimum():
    random, y = np.random.default_rng(0), np.arange(300) % 4
    x = (random.normal(size=(300, 40)) + 0.3 * random.normal(size=(4, 40))[y]) * np.logspace(0, 3, 40)
    np.save("x.npy", x)
    np.savetxt("y.txt", y, "%d")
    run("fit-classifier x.npy --labels y.txt -C 1")
    newton = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)
    _, rows, _ = predict("x.npy -m x.classifier.h5")
    assert_allclose(rows[:, 2:].astype(float), newton.predict_proba(x), atol=1e-3)


def test_cross_validation_follows_the_units_and_the_noise():
    random, y = np.random.default_rng(0), np.arange(80) % 2
    np.savetxt("y.txt", y, "%d")
    noise, sure = random.normal(size=(80, 40)), {}
    for name, values in {
        "noise": noise,
        "signal": noise + y[:, None],
        "tiny": (noise + y[:, None]) * 1e-8,
    }.items():
        np.save("x.npy", values)
        run("fit-classifier x.npy --labels y.txt")
        sure[name] = predict("x.npy -m x.classifier.h5")[1][:, 2:].astype(float).max(axis=1)
    assert sure["noise"].mean() < 0.7
    assert sure["signal"].mean() > 0.95
    assert_allclose(sure["tiny"], sure["signal"], atol=1e-5)


def test_vectors_of_another_model_or_other_options_are_refused(vectors, model):
    run("fit-classifier", vectors, "-C 1 -o c.h5")
    run("fit-gmm", SAMPLE, "--init", model, "--max-iter 1 -o other.h5")
    run("encode", SAMPLE, "-m other.h5 -o a.h5")
    run("encode", SAMPLE, "-m", model, "--power 1 -o b.h5")
    for command in ("predict -m c.h5", f"kernel -o k.h5 {vectors}"):
        fails(command, "a.h5", saying="another")
        fails(command, "b.h5", saying="differ in their options: power")


def test_bayes_rule_on_classes():
    x, y = (array[20:] for array in load_iris(return_X_y=True))
    np.savetxt("iris.csv", np.column_stack([x, y]), delimiter=",")
    run("mle iris.csv --label-column 4 -o classes.h5")
    _, rows, messages = predict("iris.csv --label-column 4 -m classes.h5")
    groups = [x[y == c] for c in range(3)]
    joint = np.array(
        [len(g) * stats.multivariate_normal(g.mean(axis=0), np.cov(g.T, ddof=0)).pdf(x) for g in groups]
    )
    assert_allclose(rows[:, 2:].astype(float), (joint / joint.sum(axis=0)).T, atol=1e-10)
    assert "accuracy 97.69% (127 of 130)" in messages
    assert [line.split() for line in messages.splitlines()[-2:]] == [
        ["1", "0", "48", "2"],
        ["2", "0", "1", "49"],
    ]


def test_a_mixture_gives_log_likelihoods(mixture, model, sift):
    items = [sift[:10], sift[:0], sift[:9000]]
    save_packed("x.h5", items)
    header, rows, _ = predict("x.h5 -m", model)
    assert header == ["name", "count", "log_likelihood"]
    assert_allclose(
        rows[:, 2].astype(float), [oracle.log_likelihood(x, **mixture.arrays()) for x in items], rtol=1e-6
    )


def save_vectors(values, labels, **columns):
    np.save("x.npy", values)
    lines = zip([f"x/{i}" for i in range(len(labels))], labels, *columns.values(), strict=True)
    with open("y.csv", "w") as file:
        csv.writer(file).writerows([["name", "label", *columns], *lines])


def cross_validated(*options):
    messages = run("fit-classifier x.npy --labels y.csv", *options).stderr
    return float(re.search(r"cross-validated accuracy ([\d.]+)%", messages)[1]), messages


def test_a_patient_never_stands_on_both_sides():
    """Each patient has a random label and five nearly equal slides, so only a leak can predict."""
    random = np.random.default_rng(0)
    patients = np.arange(60).repeat(5)
    values = random.normal(size=(60, 400))[patients] + random.normal(0, 0.1, (300, 400))
    save_vectors(values, patients % 2, patient_id=patients, slide=range(300))
    accuracy, messages = cross_validated()
    assert accuracy < 65
    assert "patient_id" in messages
    assert cross_validated("--groups slide")[0] > 95


def test_useless_vectors_get_a_warning_and_no_flat_probabilities():
    """Equal vectors with opposite labels: a held-out item's twin always misleads."""
    values = np.random.default_rng(0).normal(size=(40, 100))
    save_vectors(np.concatenate([values, 0.9 * values]), [0] * 40 + [1] * 40)
    assert "no better than" in cross_validated()[1]
    recorded = json.loads(h5py.File("x.classifier.h5").attrs["report"])
    assert recorded["c"] * 40 * values.var(axis=0).sum() > 10


@pytest.mark.parametrize("length", [3, 200])
def test_balance_matches_scikit_learn(length):
    labels = np.array([0] * 60 + [1] * 12 + [2] * 4)
    values = np.random.default_rng(0).normal(labels[:, None] / length, 1, (76, length)) + 1000
    save_vectors(values, labels)
    run("fit-classifier x.npy --labels y.csv -C 2 --balance")
    theirs = LogisticRegression(C=2, class_weight="balanced", solver="newton-cholesky", tol=1e-10)
    expected = theirs.fit(values - 1000, labels).predict_proba(values - 1000)
    assert_allclose(predict("x.npy -m x.classifier.h5")[1][:, 2:].astype(float), expected, atol=1e-5)


@pytest.mark.parametrize("whole", [False, True])
def test_a_continuous_target_is_refused(whole):
    random = np.random.default_rng(0)
    ages = random.uniform(20, 90, 80)
    save_vectors(random.normal(size=(80, 5)), ages.astype(int) if whole else ages)
    fails("fit-classifier x.npy --labels y.csv -C 1", saying="look continuous")


@pytest.mark.parametrize("classes", [[3.3, 3.4, 4.3], range(100, 1300, 100)])
def test_numbers_can_be_classes(classes):
    labels = np.repeat(classes, 4)
    save_vectors(np.random.default_rng(0).normal(labels[:, None], 0.001, (len(labels), 2)), labels)
    assert f"{len(classes)} classes" in cross_validated()[1]


@pytest.mark.parametrize("classes", [2, 3])
def test_predict_reports_its_figures_without_its_own_training_items(classes):
    random = np.random.default_rng(0)
    labels = np.minimum(random.integers(6, size=90), classes - 1)
    values = random.normal(labels[:, None], 2, (90, 4))
    save_vectors(values, labels)
    run("fit-classifier x.npy --labels y.csv --select 'x/[1-5]?'")
    _, rows, messages = predict("x.npy --labels y.csv -m x.classifier.h5")
    fresh = (np.arange(90) < 10) | (np.arange(90) >= 60)
    probabilities = rows[fresh, 2:].astype(float)
    area = metrics.roc_auc_score(
        labels[fresh], probabilities if classes > 2 else probabilities[:, 1], multi_class="ovr"
    )
    balanced = metrics.balanced_accuracy_score(labels[fresh], probabilities.argmax(axis=1))
    assert f"balanced accuracy {balanced:.2%}, AUC {area:.4f}" in messages
    assert "50 of these 90 items are training items" in messages
    save_vectors(values + 0.01, labels)  # other items, under the same names
    assert "training items" not in predict("x.npy --labels y.csv -m x.classifier.h5")[2]
