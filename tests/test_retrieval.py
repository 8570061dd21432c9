"""The nearest items, who counts as itself, and the figures of a search."""

import json
from itertools import permutations
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import SAMPLE, fails, load, run, save_hdf5, save_packed

from fvcli.io.item_table import ItemTable
from fvcli.search import code_search
from fvcli.search.scoring import Ranking, Search


def figures(*arguments):
    return json.loads(run("evaluate", *arguments, "--json").stdout)["results"][0]


def lines(path):
    return Path(path).read_text().splitlines()


def test_one_neighbour_is_enough_for_recall_at_1(vectors):
    run("kernel", vectors, "-o k.h5")
    run("kernel", vectors, "--top 1 -o n.h5")
    assert figures("n.h5")["recall"] == {"1": figures("k.h5")["recall"]["1"], "5": None, "10": None}
    assert figures("n.h5")["recall"]["1"] > 0.9
    run("kernel", vectors, "--top 1 -o whole.txt")
    for shard in (0, 1):
        run("kernel", vectors, f"--top 1 --shard {shard}/2 -o part{shard}.h5")
    run("merge part0.h5 part1.h5 --format pairs -o merged.txt")
    assert lines("merged.txt") == lines("whole.txt")
    assert len(lines("merged.txt")) == 108


@pytest.mark.parametrize("scores", [[3, 2, 2, 2, 1, 1], [1, 1, 1, 1, 1, 1], [6, 5, 4, 2, 2, 2]])
@pytest.mark.parametrize("answers", [[3], [1, 2, 5], [0, 4, 5]])
@pytest.mark.parametrize("top", [None, 5])
def test_a_figure_is_its_mean_over_the_orders_of_ties(scores, answers, top):
    scores = np.array(scores, "f4")
    orders = [order for order in permutations(range(6)) if (np.diff(scores[list(order)]) <= 0).all()]
    right = np.isin(orders, answers)[:, :top]
    precisions = (right * right.cumsum(axis=1) / np.arange(1, right.shape[1] + 1)).sum(axis=1) / len(answers)
    search = Search(
        ItemTable.of(["q"]), ItemTable.of(list("abcdef")), [np.array(answers)], np.array([-1]), top
    )
    found = search.figures([Ranking(scores, np.arange(6), whole=True)])
    assert found["map"] == pytest.approx(precisions.mean())
    for k in (1, 5):
        assert found["recall"][str(k)] == pytest.approx(right[:, :k].any(axis=1).mean())


@pytest.mark.parametrize("top", ["", "--top 10"])
def test_tied_codes_give_one_figure_in_any_order(vectors, top):
    run("fit-pca", vectors, "-d 6 -o pca.h5")
    run("reduce", vectors, "-m pca.h5 --type sign -o codes.h5")
    Path("backwards.txt").write_text("\n".join(load(vectors)["names"][::-1]))
    found = []
    for columns in ("'*'", "@backwards.txt"):
        run("kernel codes.h5 -o k.h5 --select-columns", columns, top)
        found.append(figures("k.h5"))
    assert found[0] == found[1]


@pytest.mark.parametrize("codes", ["", "-d 4 float32", "-d 4 sign", "-d 4 sign unmarked", "-d 20 int8"])
def test_a_namesake_is_not_the_item_itself(codes):
    random = np.random.default_rng(0)
    places = random.normal(size=(40, 50))
    names = [f"{i}.jpg" for i in range(40)]
    for name, noise in (("ref", 0), ("again", 1e-7), ("query", 0.2)):
        save_hdf5(f"{name}.h5", {"vectors": places + random.normal(0, noise, places.shape), "names": names})
    if codes:
        _, dims, type, *unmarked = codes.split()
        run(f"fit-pca ref.h5 -d {dims} -o pca.h5")
        for name in ("ref", "again", "query"):
            run(f"reduce {name}.h5 -m pca.h5 --type {type} -o codes.h5")
            Path("codes.h5").replace(f"{name}.h5")
            if unmarked:
                with h5py.File(f"{name}.h5", "r+") as file:
                    del file["marks"]
    for name, selves in (("query", np.full(40, -1)), ("again", np.arange(40))):
        run(f"kernel {name}.h5 ref.h5 --top 1 -o n.h5")
        assert_array_equal(load("n.h5")["row_selves"], selves)
    if not codes:
        run("kernel query.h5 ref.h5 --top 1 -o pairs.txt")
        assert lines("pairs.txt") == [f"{name} {name}" for name in names]


@pytest.fixture
def with_an_empty_item(model, sift):
    items = [sift[start : start + 40] for start in range(0, 400, 40)]
    items[3] = sift[:0]
    save_packed("x.h5", items, names=list("abcdefghij"), labels=list("xy" * 5))
    run("encode x.h5 -o v.h5 -m", model)
    run("fit-pca v.h5 -d 4 -o pca.h5")


@pytest.mark.parametrize("type", ["", "float32", "int8", "sign"])
def test_an_empty_item_has_no_neighbour_and_is_nobodys(with_an_empty_item, type):
    if type:
        run(f"reduce v.h5 -m pca.h5 --type {type} -o codes.h5")
    path = "codes.h5" if type else "v.h5"
    run("kernel", path, "--top 10 -o pairs.txt")
    assert len(lines("pairs.txt")) == 9 * 8
    assert "d" not in Path("pairs.txt").read_text().split()
    run("kernel", path, "-o k.h5")
    assert not load("k.h5")["kernel"][3].any()
    run("kernel", path, "--top 10 -o n.h5")
    assert figures("n.h5") | {"recipe": "k.h5"} == figures("k.h5")
    assert_allclose(load("pca.h5")["mean"], np.delete(load("v.h5")["vectors"], 3, 0).mean(axis=0), atol=1e-6)


def test_a_querys_own_group_is_no_answer():
    random = np.random.default_rng(0)
    slides = random.normal(size=(40, 30)).repeat(4, axis=0) + random.normal(0, 0.1, (160, 30))
    save_hdf5("v.h5", {"vectors": slides, "names": [f"s{i}" for i in range(160)]})
    rows = [f"s{i},{'ab'[i // 4 % 2]},p{i // 4}" for i in range(160)]
    Path("study.csv").write_text("\n".join(["slide,label,patient_id", *rows]))
    run("kernel v.h5 -o k.h5")
    honest = figures("k.h5 --labels study.csv --groups patient_id")["recall"]["1"]
    assert 0.3 < honest < 0.7
    run("kernel v.h5 --labels study.csv --top 1 -o n.h5")
    assert figures("n.h5")["recall"]["1"] == honest
    run("kernel v.h5 --top 1 -o short.h5")
    assert figures("short.h5 --labels study.csv")["recall"]["1"] is None


@pytest.mark.parametrize(("type", "length"), [("sign", 12), ("sign", 64), ("int8", 3), ("int8", 32)])
def test_the_searches_of_codes_give_what_the_products_would(type, length, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(3000, length)) / np.arange(1, length + 1) ** 2
    np.save("x.npy", np.tile(rows, (5, 1)).astype("f4"))  # so that every score is tied
    run(f"reduce x.npy --type {type} -o codes.h5")
    monkeypatch.setattr(code_search, "MIN_INT8_CODES", 0)
    line = "kernel codes.h5 --select 'x/1??' --select-columns '*' --top 6"
    for threads in (1, 3):
        run(line, f"--threads {threads} -o {threads}.h5")
    monkeypatch.setattr(code_search, "MAX_TOP", 0)
    run(line, "-o plain.h5")
    assert Path("1.h5").read_bytes() == Path("3.h5").read_bytes() == Path("plain.h5").read_bytes()


def test_evaluate_compares_recipes_for_search():
    stored = load(SAMPLE)
    labels = dict(zip(stored["names"], stored["labels"], strict=True))
    pairs = [(a, b) for a in labels for b in labels if a < "tr" <= b and labels[a] == labels[b]]
    Path("truth.txt").write_text("".join(f"{query} {answer}\n" for query, answer in pairs))
    sides = "--truth truth.txt --train 'train/*' --test 'test/*' --select '*-[0-3]'"
    printed = run("evaluate", SAMPLE, sides, "--try '-k 3' --json").stdout
    results = {result["recipe"]: result for result in json.loads(printed)["results"]}
    assert results.keys() == {"default", "mean", "--preset improved", "--preset vlad", "-k 3"}
    run("fit-gmm", SAMPLE, "--select 'train/*-[0-3]' -k 3 -o m.h5")
    run("kernel", SAMPLE, "-m m.h5 --select 'test/*-[0-3]' --select-columns 'train/*-[0-3]' -o k.h5")
    by_hand = figures("k.h5 --truth truth.txt")
    assert results["-k 3"]["map"] == pytest.approx(by_hand["map"])
    assert results["-k 3"]["recall"] == by_hand["recall"]


@pytest.mark.cuda
def test_the_card_gives_the_hosts_results(monkeypatch):
    products = pytest.importorskip("fvcli.backends.cuda.products")
    monkeypatch.setenv("FVCLI_TORCH_DEVICE", "cpu")
    monkeypatch.setattr(products, "MAX_SIDE", 8 * 70)
    monkeypatch.setattr("fvcli.search.pca.SIDE", 64)
    rows = np.random.default_rng(0).integers(-2, 3, (300, 9)).astype("f4")
    rows[5] = 0
    np.save("x.npy", rows)
    run("reduce x.npy --type sign -o sign.h5")
    for line in ("x.npy", "x.npy --top 80", "sign.h5 --top 4", "sign.h5 --select 'x/?' --select-columns '*'"):
        run("kernel", line, "--force -o host.h5")
        run("kernel", line, "--backend cuda --force -o card.h5")
        assert Path("card.h5").read_bytes() == Path("host.h5").read_bytes()
    falling = np.random.default_rng(0).normal(size=(150, 100)) / np.arange(1, 101)
    for values, exact in ((falling, 2500), (falling, 0), (falling.T, 2500), (falling.T, 0)):
        monkeypatch.setattr("fvcli.search.pca.MAX_EXACT", exact)
        np.save("y.npy", values.astype("f4"))
        run("fit-pca y.npy -d 5 -o host.pca.h5")
        run("fit-pca y.npy -d 5 --backend cuda -o card.pca.h5")
        assert_allclose(load("card.pca.h5")["projection"], load("host.pca.h5")["projection"], atol=1e-4)


@pytest.mark.parametrize("codes", ["", "float32", "int8", "sign"])
def test_a_copy_is_no_answer_by_its_label(codes):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(60, 80))
    vectors[:, :20] = 0  # so that all start alike
    labels = list(random.choice(["a", "b"], 60).astype(object))
    names = [f"{side}{i}" for side in "xy" for i in range(60)]
    save_hdf5("v.h5", {"vectors": np.tile(vectors, (2, 1)), "names": names, "labels": 2 * labels})
    if codes:
        run("fit-pca v.h5 -d 16 -o pca.h5")
        run(f"reduce v.h5 -m pca.h5 --type {codes} -o codes.h5")
    path = "codes.h5" if codes else "v.h5"
    run("kernel", path, "--select 'x*' --select-columns 'x*' -o once.h5")
    assert "row_copies" not in load("once.h5")
    honest = figures("once.h5")["recall"]["1"]
    assert 0.3 < honest < 0.7
    for options in ("", "--top 30" if codes == "sign" else "--top 1", "--select 'x*' --select-columns 'y*'"):
        run("kernel", path, options, "--force -o k.h5")
        assert figures("k.h5")["recall"]["1"] == pytest.approx(honest)
    Path("truth.txt").write_text("".join(f"x{i} y{i}\n" for i in range(60)))
    assert figures("k.h5 --truth truth.txt")["recall"]["1"] > 0.95
    for shard in (0, 1):
        run("kernel", path, f"--shard {shard}/2 -o part{shard}.h5")
    run("merge part0.h5 part1.h5 -o merged.h5")
    assert figures("merged.h5")["recall"]["1"] == pytest.approx(honest)


def test_an_item_is_itself_with_or_without_its_folders():
    vectors = np.random.default_rng(0).normal(size=(5, 50))
    save_hdf5("all.h5", {"vectors": vectors[:4], "names": ["a/1.jpg", "b/1.jpg", "b/2.jpg", "b/13.jpg"]})
    save_hdf5("some.h5", {"vectors": vectors[1:], "names": ["1.jpg", "im/b/2.jpg", "3.jpg", "2.jpg"]})
    run("kernel some.h5 all.h5 -o k.h5")
    assert_array_equal(load("k.h5")["row_selves"], [1, 2, -1, -1])


def test_the_nearest_are_printed_where_the_output_has_no_name(vectors):
    run("kernel", vectors, vectors, "--top 2 -o nearest.csv")
    assert run("kernel", vectors, vectors, "--top 2").stdout.splitlines() == lines("nearest.csv")
    assert len(run("kernel", vectors, vectors, "--top 2 --format pairs").stdout.split()) == 108 * 4
    fails("kernel", vectors, vectors, "--top 2 --format h5", saying="needs a name", status=2)
