"""One file carries the whole pipeline, and results of different pipelines never mix."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, SAMPLE, fails, load, report, run, save_packed

import fvcli

IMAGES = ROOT / "sample_data" / "images"
STORED = ROOT / "tests" / "stored" / "0.2.0"
EXTRACTORS = [
    "--size 64",
    pytest.param("--network facebook/dinov2-small --layer 2 --size 70", marks=pytest.mark.deep),
]


def probabilities(path):
    table = pd.read_csv(path)
    return table[[title for title in table if title.startswith("p_")]].to_numpy()


@pytest.fixture(scope="module", params=EXTRACTORS)
def chain(request, tmp_path_factory):
    """The folder of a long chain, with a size that is not the default, a PCA and a pyramid."""
    folder = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run("extract", IMAGES, request.param, "--folder-labels -o descriptors.h5")
        run("fit-gmm descriptors.h5 -k 4 --pca 8 --max-iter 3 -o model.h5")
        run("encode descriptors.h5 -m model.h5 --pyramid 1x1,2x1 -o vectors.h5")
        run("fit-pca vectors.h5 -d 16 -o pca.h5")
        run("reduce vectors.h5 -m pca.h5 -o codes.h5")
        run("fit-classifier codes.h5 -C 10 -o classifier.h5")
        run("predict codes.h5 -m classifier.h5 -o long.csv")
    return folder


def test_a_classifier_alone_gives_the_long_chains_probabilities(chain):
    shutil.copy(chain / "classifier.h5", ".")
    expected = probabilities(chain / "long.csv")
    assert expected.max(axis=1).std() > 0.01
    run("predict", IMAGES, "-m classifier.h5 -o short.csv")
    assert sorted(os.listdir()) == ["classifier.h5", "short.csv"]
    assert_allclose(probabilities("short.csv"), expected, atol=1e-5)
    for upstream in ("descriptors.h5", "vectors.h5"):
        run("predict", chain / upstream, "-m classifier.h5 -o short.csv")
        assert_allclose(probabilities("short.csv"), expected, atol=1e-5)


def test_python_takes_images_or_arrays(chain):
    pipeline = fvcli.load(chain / "classifier.h5")
    paths = sorted(IMAGES.glob("*/*.jpg"))
    chosen = [30, 2, 14]  # out of order, which the result must follow
    expected = probabilities(chain / "long.csv")[chosen]
    assert_allclose(pipeline.predict_proba([paths[i] for i in chosen]), expected, atol=1e-4)
    codes = load(chain / "codes.h5")["vectors"][chosen]
    assert_allclose(pipeline.transform(load(chain / "vectors.h5")["vectors"][chosen]), codes, atol=1e-5)
    assert_array_equal(pipeline.predict(codes), pipeline.classes_[expected.argmax(axis=1)])

    found = load(chain / "descriptors.h5")
    run("encode", chain / "descriptors.h5", "-o plain.h5 -m", chain / "model.h5")
    items = np.split(found["descriptors"], found["offsets"][1:-1])
    assert_array_equal(fvcli.load(chain / "model.h5").transform(items), load("plain.h5")["vectors"])


def test_encode_gives_vectors_or_codes_like_those_of_any_file(chain):
    for like, expected in [("vectors", "vectors"), ("pca", "vectors"), ("classifier", "codes")]:
        run("encode", IMAGES, "--folder-labels -o new.h5 -m", chain / f"{like}.h5")
        assert_allclose(load("new.h5")["vectors"], load(chain / f"{expected}.h5")["vectors"], atol=1e-5)
    run("encode", IMAGES / "brick" / "01.jpg", "-o one.h5 -m", chain / "codes.h5")
    run("reduce", IMAGES / "brick" / "01.jpg", "-o same.h5 -m", chain / "pca.h5")
    assert_allclose(load("one.h5")["vectors"], load("same.h5")["vectors"], atol=1e-6)


def test_a_query_goes_through_the_collections_pipeline(chain):
    lines = run("kernel", IMAGES / "grass" / "03.jpg", chain / "codes.h5", "--top 1 --format csv -o -").stdout
    _, _, neighbour, score = lines.splitlines()[1].split(",")
    assert (neighbour, float(score)) == ("grass/03.jpg", pytest.approx(1, abs=1e-4))


def test_an_images_contributions_add_up_to_its_score(chain):
    run("assign", IMAGES / "brick" / "01.jpg", "-o rows.h5 -m", chain / "classifier.h5")
    found = load("rows.h5")
    coefficients = load(chain / "classifier.h5")["coefficients"][found["class"][0]]
    score = coefficients @ load(chain / "codes.h5")["vectors"][0]
    assert found["contribution"].sum() == pytest.approx(score, abs=1e-4)


def test_another_size_is_recorded_and_does_not_mix(chain):
    run("encode", IMAGES / "brick" / "01.jpg", "--size 84 -o other.h5 -m", chain / "vectors.h5")
    assert "size 84" in report("info other.h5 --json")["pipeline"]["extractor"]
    fails("kernel other.h5", chain / "vectors.h5", "-o k.h5", saying=["different pipelines", "size 84"])
    fails("merge other.h5", chain / "vectors.h5", "-o all.h5", saying="different pipelines")
    fails("predict other.h5 -m", chain / "classifier.h5", saying="different pipelines")


def test_shards_of_images_merge_to_the_whole(chain):
    job = "encode", IMAGES, "--select '*/0[1-3].jpg' -m", chain / "model.h5"
    run(*job, "-o whole.h5")
    for number in range(2):
        run(*job, f"--shard {number}/2 -o {number}.h5")
    run("merge 0.h5 1.h5 -o merged.h5")
    assert Path("merged.h5").read_bytes() == Path("whole.h5").read_bytes()


def test_info_prints_the_stages_in_order(chain):
    stages = report("info --json", chain / "classifier.h5")["pipeline"]
    assert list(stages) == ["extractor", "reading", "model", "recipe", "reduction-1", "head"]
    assert stages["recipe"].startswith("pyramid 1x1,2x1")
    assert "\n  recipe " in run("info", chain / "classifier.h5").stdout


@pytest.fixture
def tokens():
    """The class shows in all rows but the first, which is loud noise and has no weight."""
    random = np.random.default_rng(0)
    items = random.normal(size=(20, 12, 3)) + np.arange(20)[:, None, None] % 2
    items[:, 0] = 100 * random.normal(size=(20, 3))
    save_packed("x.h5", list(items), labels=["a", "b"] * 10, att=np.tile(np.arange(12) > 0, 20) * 1.0)
    return list(items)


@pytest.mark.parametrize(
    ("stored", "undone"),
    [
        ("--drop-rows 1", "--drop-rows 0"),
        ("--weights att", "--weights none"),
        ("--columns 2,1,0", "--columns all"),
    ],
)
def test_the_reading_is_done_again_unless_it_is_overridden(tokens, stored, undone):
    run("fit-gmm x.h5 -k 2 -o m.h5", stored)
    run("encode x.h5 -m m.h5 -o typed.h5", stored)
    run("encode x.h5 -m m.h5 -o v.h5")
    assert_array_equal(load("v.h5")["vectors"], load("typed.h5")["vectors"])
    run("fit-classifier v.h5 -C 10 -o c.h5")
    run("predict v.h5 -m c.h5 -o long.csv")
    run("predict x.h5 -m c.h5 -o short.csv")
    assert_allclose(probabilities("short.csv"), probabilities("long.csv"))
    weights = [np.arange(12) > 0] * 20 if "weights" in stored else None
    assert_allclose(fvcli.load("c.h5").predict_proba(tokens, weights), probabilities("long.csv"), atol=1e-6)

    run("encode x.h5 -m m.h5 -o other.h5", undone)
    assert np.abs(load("other.h5")["vectors"] - load("v.h5")["vectors"]).max() > 0.01
    fails("predict other.h5 -m c.h5", saying=["different pipelines", stored.split()[0][2:]])


def test_stored_options_that_do_not_fit_are_named(tokens):
    run("fit-gmm x.h5 -k 2 --weights att -o m.h5")
    np.save("bare.npy", tokens[0])
    fails("encode bare.npy -m m.h5", saying=["records --weights att", "--weights none"])
    np.save("w.npy", np.ones(12))
    run("fit-gmm bare.npy -k 1 --weights w.npy -o m.h5")
    fails("encode bare.npy -m m.h5", saying="a file of weights", status=2)
    with pytest.raises(ValueError, match="weights="):
        fvcli.load("m.h5").transform(tokens)


def test_an_input_may_hold_just_the_stored_columns(tokens):
    frame = pd.DataFrame(np.concatenate(tokens), columns=["a", "b", "c"])
    frame.to_csv("wide.csv", index=False)
    np.save("cut.npy", frame[["b", "c"]])
    run("fit-gmm wide.csv --columns b,c -k 1 -o m.h5")
    run("encode wide.csv --columns c,b -m m.h5 -o wide.h5")
    run("encode cut.npy -m m.h5 -o cut.h5")
    run("kernel wide.h5 cut.h5 -o k.h5")
    assert load("k.h5")["kernel"] == pytest.approx(1, abs=1e-5)


def test_vectors_keep_their_origin_though_the_model_has_none(model, sift):
    for layer in (3, 9):
        save_packed(f"{layer}.h5", np.split(sift[:400], 4), labels=["a", "b"] * 2)
        with h5py.File(f"{layer}.h5", "a") as file:
            file.attrs.update(fvcli_kind="descriptors", origin=f'{{"layer": {layer}}}')
        run(f"encode {layer}.h5 -o v{layer}.h5 -m", model)
    run("fit-classifier v3.h5 -C 1 -o c.h5")
    fails("predict v9.h5 -m c.h5", saying="layer 9 against 3")
    fails("predict 9.h5 -m c.h5", saying="layer 9 against 3")
    fails("encode", IMAGES, "-m", model, saying="does not record how")


def test_the_recipe_that_python_saved_is_used():
    run("encode", STORED / "descriptors.h5", "-o saved.h5 -m", STORED / "encoder.h5")
    run("encode", STORED / "descriptors.h5", "-o typed.h5 --power 1 -m", STORED / "mixture.h5")
    assert_array_equal(load("saved.h5")["vectors"], load("typed.h5")["vectors"])
    run("encode", STORED / "descriptors.h5", "-o back.h5 --preset auto -m", STORED / "encoder.h5")
    assert_allclose(load("back.h5")["vectors"], load(STORED / "vectors.h5")["vectors"], atol=1e-4)


def test_the_empirical_information_needs_its_reference_once(tokens):
    run("fit-gmm x.h5 -k 2 --drop-rows 1 -o m.h5")
    run("encode x.h5 -m m.h5 --information empirical --reference x.h5 -o v.h5")
    run("encode x.h5 -m v.h5 -o again.h5")
    assert Path("again.h5").read_bytes() == Path("v.h5").read_bytes()


def test_a_file_that_only_names_its_model_takes_it_from_another():
    descriptors = STORED / "descriptors.h5"
    fails("kernel", descriptors, STORED / "vectors.h5", "-o k.h5", saying="does not hold its model")
    run("kernel", descriptors, STORED / "vectors.h5", "-o k.h5 -m", STORED / "mixture.h5")
    assert_allclose(np.diag(load("k.h5")["kernel"]), 1, atol=1e-4)
    fails("kernel", descriptors, "-o k.h5", saying="-m", status=2)


def test_the_mean_needs_no_model(sift):
    run("encode", SAMPLE, "--preset mean -o mean.h5")
    assert_allclose(load("mean.h5")["vectors"], sift.reshape(-1, 169, 128).mean(axis=1), rtol=1e-5)
    fails("encode", SAMPLE, saying="needs a model", status=2)


def test_a_damaged_stage_is_refused(vectors):
    shutil.copy(vectors, "v.h5")
    with h5py.File("v.h5", "a") as file:
        file.attrs["pipeline"] = '{"model": 3}'
    fails("encode", SAMPLE, "-m v.h5", saying="record of the stage")


def test_shards_of_different_pipelines_do_not_merge():
    run("fit-gmm", STORED / "descriptors.h5", "-k 2 --pca 4 -o m.h5")
    job = "encode", IMAGES, "--select 'brick/0[1-4].jpg' -m m.h5"
    run(*job, "--shard 0/2 -o 0.h5")
    for other, cause in [("--size 56", "size 56 against 48"), ("--drop-rows 1", "drop-rows 1 against 0")]:
        run(*job, other, "--shard 1/2 -o 1.h5")
        fails("merge 0.h5 1.h5 -o all.h5", saying=["another pipeline", cause.split()[0]])


@pytest.mark.parametrize("recipe", ["--preset mean", ""])
@pytest.mark.parametrize(("cutting", "count"), [("--item-column slide", 20), ("", 240)])
def test_a_new_table_is_cut_into_items_as_the_training_table_was(tokens, recipe, cutting, count):
    frame = pd.DataFrame(np.concatenate(tokens), columns=["a", "b", "c"])
    if cutting:
        frame["slide"] = [f"s{row // 12}" for row in range(240)]
    frame.assign(kind=np.repeat(["u", "v"] * 10, 12)).to_csv("train.csv", index=False)
    frame.to_csv("new.csv", index=False)
    run("fit-gmm train.csv --label-column kind -k 2 -o m.h5", cutting)
    run("encode train.csv --label-column kind -m m.h5 -o v.h5", recipe)
    run("fit-classifier v.h5 -C 1 -o c.h5")
    run("predict new.csv -m c.h5 -o new-items.csv")
    run("predict v.h5 -m c.h5 -o training-items.csv")
    assert len(probabilities("new-items.csv")) == count
    assert_allclose(probabilities("new-items.csv"), probabilities("training-items.csv"), atol=1e-6)
    frame[["a", "b", "c"]][:12].to_csv("one.csv", index=False)
    assert run("predict one.csv -m c.h5", "" if cutting else "--layout ND").stdout.count("\n") == 2


@pytest.mark.parametrize("recipe", ["", "--preset vlfeat --power 1", "--preset vlad", "--information exact"])
def test_the_estimator_loads_any_file_with_its_reading(tokens, recipe):
    run("fit-gmm x.h5 -k 2 --drop-rows 1 --columns 2,0 -o m.h5")
    run("encode x.h5 -m m.h5 -o v.h5", recipe)
    assert_array_equal(fvcli.FisherVectorEncoder.load("v.h5").transform(tokens), load("v.h5")["vectors"])


def test_a_model_given_beside_older_vectors_goes_into_their_classifier(model):
    job = "fit-classifier", STORED / "vectors.h5", "-C 1 -o c.h5 -m"
    fails(*job, model, saying="is another")
    run(*job, STORED / "mixture.h5")
    run("predict", STORED / "descriptors.h5", "-m c.h5 -o short.csv")
    run("predict", STORED / "vectors.h5", "-m c.h5 -o long.csv")
    assert_allclose(probabilities("short.csv"), probabilities("long.csv"), atol=1e-4)
    assert "does not record its images' size" in run("predict", IMAGES / "brick" / "01.jpg", "-m c.h5").stderr


def test_libsvm_has_no_class_for_a_missing_label(tokens):
    Path("y.csv").write_text(
        "name,label\n" + "".join(f"x/{i},{'NA' if i < 2 else i % 2}\n" for i in range(20))
    )
    fails("encode x.h5 --preset mean --labels y.csv -o v.libsvm", saying="2 items have no label")
