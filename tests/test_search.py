"""Principal axes, codes, collections and pairs."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from support import ROOT, SAMPLE, fails, load, run, save_hdf5

from fvcli.encode.codes import rotation
from fvcli.encode.vectors import open_vectors
from fvcli.engine.executor import Machine
from fvcli.io.read.files import Files
from fvcli.search import pca, products
from fvcli.search.reduce import Reduce
from fvcli.search.top import Highest, candidates

TYPES = ["float32", "float16", "int8", "sign"]


def spread_out(count, length, seed=0):
    """Far from zero, with variances that fall along axes of their own."""
    random = np.random.default_rng(seed)
    rank = min(count, length)
    axes = np.linalg.qr(random.normal(size=(length, rank)))[0].T
    return ((random.normal(size=(count, rank)) / np.arange(1, rank + 1)) @ axes + 5).astype("f4")


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def content(path):
    return Path(path).read_bytes()


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(pca, "SIDE", 64)


@pytest.fixture(params=["exact", "iterated"])
def method(request, monkeypatch):
    if request.param == "iterated":
        monkeypatch.setattr(pca, "MAX_EXACT", 0)
    return request.param


@pytest.fixture
def codes(vectors):
    """TYPE.h5 for each type, of 20 values: not a whole number of bytes of signs."""
    run("fit-pca", vectors, "-d 20 -o pca.h5")
    for type in TYPES:
        run("reduce", vectors, f"-m pca.h5 --type {type} -o {type}.h5")


@pytest.mark.parametrize("shape", [(300, 130), (130, 300)])
def test_the_axes_are_those_of_scikit_learn(shape, method, small_tiles):
    rows = spread_out(*shape)
    np.save("x.npy", rows)
    run("fit-pca x.npy -d 8 --threads 1")
    expected = PCA(8, svd_solver="full").fit(rows.astype("f8"))
    found = load("x.pca.h5")
    assert_allclose(found["mean"], expected.mean_, rtol=1e-12)
    assert_allclose(found["variances"], expected.explained_variance_, rtol=1e-5)
    assert_allclose(np.abs(found["projection"] @ expected.components_.T), np.eye(8), atol=1e-3)
    with h5py.File("x.pca.h5") as file:
        kept = json.loads(file.attrs["report"])["variance_kept"]
    assert kept == pytest.approx(expected.explained_variance_ratio_.sum(), rel=1e-5)
    run("fit-pca x.npy -d 8 --threads 3 --memory 200M -o other.h5")
    assert content("other.h5") == content("x.pca.h5")


def test_the_iteration_keeps_nearly_all_that_it_could_of_a_flat_spectrum(monkeypatch):
    monkeypatch.setattr(pca, "MAX_EXACT", 0)
    rows = np.random.default_rng(0).normal(size=(400, 600)).astype("f4")
    np.save("x.npy", rows)
    run("fit-pca x.npy -d 30")
    best = PCA(30, svd_solver="full").fit(rows).explained_variance_.sum()
    assert np.var(rows @ load("x.pca.h5")["projection"].T, axis=0, ddof=1).sum() > 0.999 * best


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_units_do_not_matter(scale, method):
    rows = spread_out(100, 60)
    np.save("x.npy", rows)
    np.save("scaled.npy", rows * np.float32(scale))
    for name in ("x", "scaled"):
        run(f"fit-pca {name}.npy -d 4 --whiten 1")
        run(f"reduce {name}.npy -m {name}.pca.h5")
    assert_allclose(load("scaled.reduced.h5")["vectors"], load("x.reduced.h5")["vectors"], atol=1e-3)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_reduce_centres_projects_whitens_and_returns_to_unit_length(power):
    rows = spread_out(40, 5000)
    np.save("x.npy", rows[:30])
    np.save("new.npy", rows[30:])
    run("fit-pca x.npy -d 6", f"--whiten {power}" if power else "")
    run("reduce new.npy -m x.pca.h5")
    fitted = PCA(6, svd_solver="full").fit(rows[:30].astype("f8"))
    expected = unit(fitted.transform(rows[30:]) / np.sqrt(fitted.explained_variance_) ** power)
    found = load("new.reduced.h5")["vectors"]
    assert_allclose(found * np.sign(found[0] * expected[0]), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(300, 130), (130, 300)])
def test_a_rotation_keeps_the_kernel_and_lets_signs_tell_angles(shape):
    np.save("x.npy", spread_out(*shape))

    def kernel(fitting, reducing):
        run(f"fit-pca x.npy -d 128 {fitting} -o pca.h5")
        run(f"reduce x.npy -m pca.h5 {reducing} -o codes.h5")
        run("kernel codes.h5 -o k.npy")
        return np.load("k.npy")

    exact = kernel("", "")
    assert_allclose(kernel("--rotate", ""), exact, atol=1e-5)
    by_angle = 1 - 2 * np.arccos(exact.clip(-1, 1)) / np.pi
    for fitting in ("", "--rotate"):
        assert np.std(kernel(fitting, "--type sign") - by_angle) < 1 / np.sqrt(128)  # as for independent bits
    assert np.std(kernel("", "--type sign --no-rotate") - by_angle) > 0.25


def test_the_rotation_never_changes():
    normal = np.array([1.764052346, 2.240893199, 0.950088418])  # the first column that the seed gives
    assert_allclose(rotation(3)[:, 0], normal / np.linalg.norm(normal))
    assert_allclose(rotation(3).T @ rotation(3), np.eye(3), atol=1e-12)


def test_rotated_signs_never_mix_with_unrotated_ones():
    vectors, pca, old = (ROOT / "tests/stored/0.2.0" / f"{name}.h5" for name in ("vectors", "pca", "sign"))
    run("reduce", vectors, "-m", pca, "--type sign -o new.h5")
    for command in ("kernel", "merge"):
        fails(command, old, "new.h5 -o both.h5", saying="different reductions")
    run("reduce", old, "--type sign -o same.h5")
    run("reduce", vectors, "-m", pca, "--type sign --no-rotate -o back.h5")
    for path in ("same.h5", "back.h5"):
        assert_array_equal(load(path)["vectors"], load(old)["vectors"])
        run("kernel", old, path, "-o both.h5")


@pytest.mark.parametrize("type", TYPES)
def test_a_file_s_stage_makes_its_codes_again(vectors, codes, type):
    stored = open_vectors(Files(), f"{type}.h5")
    step = Reduce.from_stage(stored.stages["reduction-1"])
    assert_array_equal(step.codes(load(vectors)["vectors"]), stored.read_stored(), strict=True)
    with step.applied(open_vectors(Files(), str(vectors)), Machine()) as again:
        assert_array_equal(again.read(), stored.read())


@pytest.mark.parametrize("type", ["int8", "sign"])
def test_descriptors_go_through_the_steps_that_a_file_holds(codes, model, type):
    chosen = "--select '*-[01]'"
    run("reduce", SAMPLE, chosen, f"-m pca.h5 --type {type} -o new.h5")
    run(f"kernel new.h5 {type}.h5 --top 3 -o long.h5")
    run("kernel", SAMPLE, f"{type}.h5", chosen, "--top 3 -o short.h5")
    assert_array_equal(load("short.h5")["scores"], load("long.h5")["scores"])
    assert (load("short.h5")["row_selves"] >= 0).all()
    run("fit-pca", SAMPLE, "-m", model, "-d 20 -o again.h5")
    assert_array_equal(load("again.h5")["projection"], load("pca.h5")["projection"])


def test_a_query_does_not_overflow_the_gain_of_a_collection():
    np.save("even.npy", np.ones((2, 400)))
    np.save("peaked.npy", np.eye(1, 400))
    run("reduce even.npy --type int8 -o even.h5")
    step = Reduce.from_stage(open_vectors(Files(), "even.h5").stages["reduction-1"])
    with step.applied(open_vectors(Files(), "peaked.npy"), Machine()) as query:
        assert_allclose(query.read(), np.eye(1, 400))


def test_more_axes_than_there_are(method):
    rows = spread_out(60, 50)
    np.save("x.npy", rows)
    fails("fit-pca x.npy -d 51", saying="Give -d 50 or less")
    fails("fit-pca x.npy --select 'x/?' -d 10", saying="10 vectors have at most 9 axes")
    fails("fit-pca x.npy --select x/1 -d 1", saying="one vector")
    np.save("x.npy", np.tile(rows[:4], (15, 1)))
    fails("fit-pca x.npy -d 5 --whiten 1", saying="only 3 axes")
    np.save("x.npy", np.tile(rows[0], (60, 1)))
    fails("fit-pca x.npy -d 1", saying="all its vectors are the same")


def test_a_vector_that_is_not_finite_is_named():
    rows = spread_out(10, 8)
    np.save("x.npy", rows)
    run("fit-pca x.npy -d 2")
    rows[7, 3] = np.inf
    np.save("bad.npy", rows)
    for line in ("fit-pca bad.npy -d 2", "reduce bad.npy -m x.pca.h5", "reduce bad.npy --type sign"):
        fails(line, saying="item 'bad/7'")


def test_what_each_type_stores_and_stands_for(vectors, codes):
    exact = load("float32.h5")["vectors"]
    stored = {type: load(f"{type}.h5") for type in TYPES}
    assert_array_equal(stored["float16"]["vectors"], exact.astype("f2"), strict=True)
    assert_array_equal(stored["int8"]["vectors"], np.rint(127 * exact).astype("i1"), strict=True)
    rotated = exact @ rotation(20)
    assert_array_equal(stored["sign"]["vectors"], np.packbits(rotated > 0, axis=1), strict=True)
    for key in ("names", "labels", "counts"):
        assert_array_equal(stored["sign"][key], load(vectors)[key])
    signs = np.where(rotated > 0, 1, -1) / np.sqrt(20)
    for type, values, error in [("float16", exact, 1e-3), ("int8", exact, 0.015), ("sign", signs, 1e-6)]:
        run(f"kernel {type}.h5 -o k.npy")
        assert_allclose(np.load("k.npy"), values @ values.T, atol=error)
    assert_allclose(open_vectors(Files(), "sign.h5").read(slice(5, 19)), signs[:, 5:19], rtol=1e-6)


@pytest.mark.parametrize("type", ["int8", "sign"])
def test_long_vectors_need_no_pca(vectors, type):
    exact = load(vectors)["vectors"]
    assert exact.shape[1] > products.READ_BYTES // 4
    run("reduce", vectors, f"--type {type} -o codes.h5")
    run("kernel codes.h5 -o k.npy")
    values = exact if type == "int8" else unit(np.where(exact > 0, 1, -1))
    assert_allclose(np.load("k.npy"), values @ values.T, atol=0.01 if type == "int8" else 1e-4)


def test_int8_codes_of_different_gains_mix():
    even = unit(np.random.default_rng(0).normal(size=(3, 300)))
    peaked = np.eye(1, 300)
    np.save("even.npy", even)
    np.save("peaked.npy", peaked)
    run("reduce even.npy --type int8 -o even.h5")
    run("reduce even.npy --type int8 -o codes.npy")
    run("reduce peaked.npy --type int8 -o peaked.h5")
    assert 64 <= np.abs(np.load("codes.npy")).max() <= 127
    assert_array_equal(load("peaked.h5")["vectors"], 127 * peaked)
    for name in ("even.h5", "codes.npy"):
        run("kernel", name, "peaked.h5 -o k.npy")
        assert_allclose(np.load("k.npy"), even @ peaked.T, atol=1e-3)
    run("merge even.h5 peaked.h5 -o all.h5")
    assert_allclose(open_vectors(Files(), "all.h5").read(), [*even, *peaked], atol=0.005)


def test_int8_never_rounds_a_vector_away():
    np.save("x.npy", [np.eye(1, 90_000)[0], np.ones(90_000)])
    fails("reduce x.npy --type int8", saying=["item 'x/1'", "float16"])


def test_a_vector_of_zeros_stays_so():
    np.save("x.npy", np.array([[0, 0], [3e30, 4e30]], "f4"))
    run("reduce x.npy --type float16 -o y.npy")
    assert_array_equal(np.load("y.npy"), np.array([[0, 0], [0.6, 0.8]], "f2"))


@pytest.mark.parametrize("type", TYPES[1:])
def test_classifiers_take_codes(vectors, codes, type):
    run(f"fit-classifier {type}.h5 --select 'train/*' -C 10 -o c.h5")
    run(f"predict {type}.h5 -m c.h5 -o codes.csv")
    values = open_vectors(Files(), f"{type}.h5").read()
    plain = {key: load(vectors)[key] for key in ("names", "labels")}
    save_hdf5("plain.h5", {"vectors": values, **plain})
    run("fit-classifier plain.h5 --select 'train/*' -C 10 -o plain.c.h5")
    run("predict plain.h5 -m plain.c.h5 -o plain.csv")
    assert content("codes.csv") == content("plain.csv")
    fails("predict float32.h5 -m c.h5", saying="different reductions")


def test_plot_takes_codes(codes):
    run("plot sign.h5 -o sign.svg")
    assert b"<svg" in content("sign.svg")


def test_different_reductions_never_mix(vectors, codes):
    run("fit-pca", vectors, "-d 20 --whiten 0.5 -o white.h5")
    run("reduce", vectors, "-m white.h5 --type int8 -o other.h5")
    run("reduce", vectors, "--type float16 -o long.h5")
    for pair in ("int8.h5 other.h5", "int8.h5 float16.h5", f"long.h5 {vectors}"):
        fails("merge", pair, "-o all.h5", saying="different reductions")
    for pair in ("int8.h5 other.h5", "int8.h5 float16.h5"):
        fails("kernel", pair, "-o k.h5", saying="different reductions")
    fails("reduce long.h5 -m pca.h5", saying="different reductions")
    fails("reduce sign.h5 --type int8", saying="cannot bring back", status=2)
    fails("reduce", vectors, "-m", vectors, saying="not a PCA")


def test_a_pca_takes_only_its_own_kind_of_vectors(model, codes):
    run("encode", SAMPLE, "-m", model, "--power 1 -o linear.h5")
    fails("reduce linear.h5 -m pca.h5", saying="differ in their options: power")


def test_codes_can_be_made_in_two_steps(codes):
    run("reduce float32.h5 --type sign -o later.h5")
    assert_array_equal(load("later.h5")["vectors"], load("sign.h5")["vectors"])
    run("kernel later.h5 sign.h5 -o k.h5")


@pytest.mark.parametrize("type", ["int8", "sign"])
@pytest.mark.parametrize("format", ["npy", "npz", "mat", "safetensors"])
def test_exported_codes_are_read_back_as_codes(vectors, type, format):
    run("fit-pca", vectors, "-d 16 -o pca.h5")
    for suffix in ("h5", format):
        run("reduce", vectors, f"-m pca.h5 --type {type} -o codes.{suffix}")
    run("kernel codes.h5 codes.h5 -o expected.npy")
    run(f"kernel codes.{format} codes.h5 -o found.npy")
    assert_array_equal(np.load("found.npy"), np.load("expected.npy"))
    fails("reduce", vectors, f"--type {type} -o codes.csv", saying="csv cannot hold", status=2)


def test_codes_that_do_not_fit_their_record(codes):
    with h5py.File("sign.h5", "r+") as file:
        file.attrs["options"] = file.attrs["options"].replace('"length": 20', '"length": 200')
    fails("kernel sign.h5", saying="does not hold 200 values in sign")


@pytest.mark.parametrize("type", TYPES)
def test_faiss_takes_the_arrays_as_they_are(vectors, type):
    faiss = pytest.importorskip("faiss")
    run("fit-pca", vectors, "-d 24 -o pca.h5")
    run("reduce", vectors, f"-m pca.h5 --type {type} -o codes.npy")
    run("kernel codes.npy -o kernel.npy")
    run("kernel codes.npy --top 5 -o top.h5")
    codes = np.load("codes.npy")
    index = faiss.IndexBinaryFlat(24) if type == "sign" else faiss.IndexFlatIP(24)
    index.add(codes)
    scores, indices = index.search(codes, 5)
    scores = {"sign": 1 - scores / 12, "int8": scores / 127**2}.get(type, scores)
    assert_allclose(load("top.h5")["scores"], scores, atol=1e-6)
    # Its neighbours may differ from fvcli's, but only among ties.
    assert_allclose(np.take_along_axis(np.load("kernel.npy"), indices, 1), scores, atol=1e-6)


@pytest.mark.parametrize("count", [1, 7, 50, 400])
@pytest.mark.parametrize("trend", [-1, 0, 1])
@pytest.mark.parametrize("lag", [1, 4])
def test_the_highest_scores_do_not_depend_on_how_old_the_floors_are(count, trend, lag):
    scores = np.random.default_rng(0).integers(5, size=(9, 400)) + trend * np.arange(400) // 8
    best = Highest(9, count, 20, np.dtype("f4"))
    floors = [best.floors] * lag
    for start in range(0, 400, 20):
        best.add(candidates(scores[:, start : start + 20].astype("f4"), floors[-lag], count), start)
        floors.append(best.floors)
    (found,) = best.pieces()
    assert_array_equal(found.indices, np.argsort(-scores, axis=1, kind="stable")[:, :count])


def named(path, names):
    rows = np.random.default_rng(len(names)).normal(size=(len(names), 5))
    save_hdf5(path, {"vectors": rows, "names": names})
    return rows


def test_pairs_never_hold_an_item_with_itself():
    names = [f"db/{i}.jpg" for i in range(30)]
    rows = named("x.h5", names)
    scores = rows @ rows.T
    assert (scores.argmax(axis=1) != range(30)).any()  # an item need not be its own nearest
    np.fill_diagonal(scores, -np.inf)
    order = np.argsort(-scores, axis=1)
    for top in (1, 3, 100):  # each replaces the last
        run(f"kernel x.h5 --top {top} --format pairs")
        expected = [f"{names[i]} {names[j]}" for i in range(30) for j in order[i, : min(top, 29)]]
        assert Path("x.kernel.txt").read_text().splitlines() == expected
    run("kernel x.h5 --select db/0.jpg --select-columns 'db/1?.jpg' --top 4 -o pairs.txt")
    assert len(Path("pairs.txt").read_text().splitlines()) == 4
    fails("kernel x.h5 --format pairs", saying="--top N", status=2)


def test_pairs_refuse_names_that_their_readers_would_split():
    for name in ("my photo.jpg", "#1.jpg"):
        named("x.h5", ["a.jpg", name])
        fails("kernel x.h5 --top 1 -o pairs.txt", saying=repr(name))


def test_colmap_reads_the_pairs():
    pycolmap = pytest.importorskip("pycolmap")
    names = [f"db/{i}.jpg" for i in range(6)]
    named("x.h5", names)
    run("kernel x.h5 --top 2 -o pairs.txt")
    with pycolmap.Database.open("colmap.db") as database:
        camera = database.write_camera(
            pycolmap.Camera(model="SIMPLE_PINHOLE", width=9, height=9, params=[9, 4, 4])
        )
        ids = {database.write_image(pycolmap.Image(name=name, camera_id=camera)): name for name in names}
        options = pycolmap.ImportedPairingOptions(match_list_path="pairs.txt")
        pairs = pycolmap.ImportedPairGenerator(options, database).all_pairs()
    written = {frozenset(line.split()) for line in Path("pairs.txt").read_text().splitlines()}
    assert {frozenset(map(ids.get, pair)) for pair in pairs} == written


@pytest.fixture
def halves(vectors):
    """Codes of all the items in whole.h5, and of its first and last ones in a.h5 and b.h5."""
    names = load(vectors)["names"]
    run("reduce", vectors, "--type sign -o whole.h5")
    for path, some in (("a.h5", names[:10]), ("b.h5", names[10:])):
        Path("some.txt").write_text("\n".join(some))
        run("reduce", vectors, "--type sign --select @some.txt -o", path)


def test_a_collection_grows_in_place(halves):
    run("merge a.h5 b.h5 -o all.h5")
    assert content("all.h5") == content("whole.h5")
    run("merge a.h5 b.h5 -o all.h5")
    run("merge a.h5 b.h5 -o a.h5")
    assert content("a.h5") == content("whole.h5")
    fails("merge a.h5 b.h5 -o a.h5", saying="already in a.h5")
    assert content("a.h5") == content("whole.h5")


def test_merge_loses_nothing_that_its_output_held(halves):
    before = content("a.h5")
    fails("merge -o a.h5 b.h5", saying="10 vectors that the result would lack")
    fails("merge a.h5 b.h5 -o a.h5 --format npy", saying="lose its names")
    Path("list").write_text("a.h5\nb.h5\n")
    fails("merge @list -o list --force", saying="one of the inputs")
    assert content("a.h5") == before
    Path("mine.h5").write_bytes(before)
    with h5py.File("mine.h5", "r+") as file:
        file["gps"] = np.zeros((10, 2))
    fails("merge mine.h5 b.h5 -o mine.h5", saying="also holds gps")
    run("merge -o a.h5 b.h5 --force")
    assert content("a.h5") == content("b.h5")


def test_a_collection_in_hlocs_layout_grows_too(model, vectors):
    for part in ("train", "test"):
        run("encode", SAMPLE, "-m", model, f"--select '{part}/*' --format hloc -o {part}.h5")
    fails("merge train.h5 test.h5 -o train.h5", saying="Add --format hloc")
    run("merge train.h5 test.h5 -o train.h5 --format hloc")
    run("merge train.h5 -o all.h5")
    found = load("all.h5")
    expected = load(vectors)
    order = [found["names"].index(name) for name in expected["names"]]
    assert_allclose(found["vectors"][order], expected["vectors"], atol=1e-6)
    assert_array_equal(found["counts"][order], expected["counts"])


def test_merge_takes_only_vectors_that_belong_together(model, vectors, sift):
    np.save("new.npy", sift[:50])
    fails("merge", vectors, "new.npy -o all.h5", saying="new.npy: it is not a shard, nor vectors")
    run("encode new.npy -m", model, "--power 1")
    fails("merge", vectors, "new.fv.h5 -o all.h5", saying="differ in their options: power")
    run("encode new.npy -m", model)
    fails("merge", vectors, "new.fv.h5 -o all.h5", saying="new.fv.h5 has none")


def test_an_item_is_no_longer_skipped_once_it_is_added(model, sift):
    np.save("a.npy", sift[:50])
    for name in ("b.npy", "c.npy"):
        Path(name).write_text("broken")
    run("encode a.npy b.npy c.npy --on-error skip -o all.h5 -m", model)
    np.save("b.npy", sift[50:99])
    run("encode b.npy -m", model)
    run("merge all.h5 b.fv.h5 -o all.h5")
    assert load("all.h5")["names"] == ["a", "b"]
    assert load("all.h5")["skipped_names"] == ["c"]
