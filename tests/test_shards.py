import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ROOT, SAMPLE, distance, fails, load, needs, report, run, save_packed, shell

from fvcli.io import shards as shard_files


def shards(count, *arguments):
    """Runs them, and returns their names out of order."""
    for i in range(count):
        run(*arguments, f"--shard {i}/{count} -o part{i}.h5")
    return " ".join(f"part{i}.h5" for i in np.random.default_rng(0).permutation(count))


def assert_merges_exactly(count, *arguments, output="h5"):
    run(*arguments, f"-o whole.{output}")
    run("merge", shards(count, *arguments), f"-o merged.{output}")
    assert Path(f"merged.{output}").read_bytes() == Path(f"whole.{output}").read_bytes()


@pytest.mark.parametrize("count", [1, 7])
def test_vectors_with_more_shards_than_items(model, sift, count):
    save_packed("x.h5", [sift[:5], sift, sift[:0], sift[100:9000]], labels=list("abab"))
    assert_merges_exactly(count, "encode x.h5 -m", model)


def test_shards_are_balanced_by_rows(model, sift):
    save_packed("x.h5", [sift[:9000], *np.split(sift[9000:18000], 9)])
    shards(2, "encode x.h5 -m", model)
    assert [load(f"part{i}.h5")["counts"].sum() for i in range(2)] == [9000, 9000]


def test_skipped_items_are_recorded_once(model, sift):
    save_packed("x.h5", [sift[:5], sift[:5] * np.nan, sift[5:9]])
    Path("bad.npy").write_text("junk")
    assert_merges_exactly(3, "encode x.h5 bad.npy --on-error skip -m", model)
    os.mkdir("kernel")
    os.chdir("kernel")
    assert_merges_exactly(2, "kernel ../x.h5 --on-error skip -m", model)


@pytest.mark.parametrize(
    ("given", "output"), [("x.npy", "h5"), ("x.npy y.npy", "npy"), ("x.npy --top 3", "csv")]
)
def test_kernels(given, output):
    rows = np.random.default_rng(0).normal(size=(2600, 9)).astype("f4")
    np.save("x.npy", rows)
    np.save("y.npy", rows[:10])
    assert_merges_exactly(4, "kernel", given, output=output)


@pytest.mark.parametrize("options", ["", "--adapt 16", "--sample 10000"])
def test_an_em_step(model, options):
    run("fit-gmm", SAMPLE, "--init", model, options, "--max-iter 1 -o whole.h5")
    run("merge", shards(4, "fit-gmm", SAMPLE, "--init", model, options), "-o merged.h5")
    for name in ("weights", "means", "variances"):
        assert_allclose(load("merged.h5")[name], load("whole.h5")[name], rtol=1e-10, atol=1e-12)


def test_an_estimate():
    run("merge", shards(4, "mle", SAMPLE, "--bayes"), "-o merged.json")
    run("mle", SAMPLE, "--bayes -o whole.json")
    merged, whole = (json.loads(Path(name).read_text()) for name in ("merged.json", "whole.json"))
    for ours, theirs in zip(merged["classes"], whole["classes"], strict=True):
        assert (ours["label"], ours["n"]) == (theirs["label"], theirs["n"])
        assert_allclose(ours["map"]["covariance"], theirs["map"]["covariance"], rtol=1e-10, atol=1e-10)


def test_shards_from_different_processors(model, vectors):
    run("encode", SAMPLE, "-m", model, "--shard 0/2 -o a.h5")
    run("encode", SAMPLE, "-m", model, "--shard 1/2 -o b.h5 --backend numpy")
    run("merge a.h5 b.h5 -o merged.h5")
    assert distance(load("merged.h5")["vectors"], load(vectors)["vectors"]) < 5e-4


def test_an_incomplete_set_is_refused(model, sift, vectors):
    save_packed("x.h5", np.split(sift[:60], 6))
    shards(6, "encode x.h5 -m", model)
    fails("merge part0.h5 part4.h5 -o out.h5", saying="Run these indices again: 1-3,5")
    fails("merge . part2.h5 -o out.h5", saying="x.h5: it is not a shard")
    everything = " ".join(f"part{i}.h5" for i in range(6))
    Path("copy.h5").write_bytes(Path("part2.h5").read_bytes())
    fails("merge", everything, "copy.h5 -o out.h5", saying="shard 2 is repeated: part2.h5 and copy.h5")
    run("fit-gmm", SAMPLE, "-k 2 -o other.h5")
    os.mkdir("elsewhere")
    save_packed("elsewhere/x.h5", np.split(sift[60:120], 6))
    foreign = {
        "x.h5 -m other.h5": "model",
        f"x.h5 -m {model} --power 1": "choice of options",
        f"elsewhere/x.h5 -m {model}": "input list",
    }
    for given, what in foreign.items():
        run("encode", given, "--shard 0/6 -o part0.h5")
        fails(
            "merge",
            everything,
            "-o out.h5",
            saying=["part0.h5 is a foreign shard 0", f"another {what}", "again: 0"],
        )
    assert not os.path.exists("out.h5")
    for command in ("kernel", "kernel -o k.h5 " + str(vectors), "fit-classifier", "plot -o x.png"):
        fails(command, "part1.h5", saying="only shard 1/6")
    fails("mle part1.h5::vectors", saying="only shard 1/6")
    assert report("info part1.h5 --json")["shard"] == "1/6"


def test_a_folder_of_shards_is_not_taken_for_descriptors(model):
    os.mkdir("d")
    run("encode", SAMPLE, "-m", model, "--shard 0/2 -o d/0.h5")
    fails("mle d", saying="no item")


@pytest.fixture
def folder(sift):
    """Far more files than a catalog's fingerprint probes."""
    os.mkdir("d")
    for i in range(100):
        np.save(f"d/{i}.npy", sift[5 * i : 5 * i + 5])


def test_inputs_that_were_rewritten_between_shards(model, folder):
    run("encode d --shard 0/2 -o 0.h5 -m", model)
    rows = np.load("d/7.npy")
    rows[0, 0] += 1
    np.save("d/7.npy", rows)
    run("encode d --shard 1/2 -o 1.h5 -m", model)
    fails("merge 0.h5 1.h5 -o all.h5", saying=["stale: 0.h5", "again: 0"])
    run("encode d --shard 0/2 -o 0.h5 -m", model)
    run("merge 0.h5 1.h5 -o all.h5")


def test_a_large_input_counts_by_its_time_unless_it_was_staged(model, sift, monkeypatch):
    monkeypatch.setattr(shard_files, "SURVEY_BYTES", 4096)
    os.mkdir("node")
    save_packed("x.h5", np.split(sift[:900], 3))
    shutil.copyfile("x.h5", "node/x.h5")
    run("encode x.h5 --shard 0/2 -o 0.h5 -m", model)
    run("encode node/x.h5 --shard 1/2 -o 1.h5 -m", model)
    run("merge 0.h5 1.h5 -o all.h5")
    with h5py.File("x.h5", "r+") as file:
        file["descriptors"][1, 1] += 1  # where no window falls
    run("encode x.h5 --shard 1/2 -o 1.h5 -m", model)
    with h5py.File("0.h5") as first, h5py.File("1.h5") as second:
        assert first.attrs["shard_contents"] == second.attrs["shard_contents"]
    fails("merge 0.h5 1.h5 -o all.h5", saying="stale: 0.h5")


def test_after_items_are_added_the_older_shards_are_the_stale_ones(model, sift, folder):
    parts = shards(4, "encode d -m", model)
    np.save("d/new.npy", sift[:7])
    run("encode d --shard 3/4 -o part3.h5 -m", model)
    saying = ["stale: part0.h5, part1.h5, part2.h5", "Run these indices again: 0-2"]
    fails("merge", parts, "-o all.h5", saying=saying)


def test_a_newest_shard_with_other_options_may_be_the_right_one(model, folder):
    parts = shards(4, "encode d -m", model)
    run("encode d --shard 3/4 -o part3.h5 --power 1 -m", model)
    fails("merge", parts, "-o all.h5", saying=["again: 3", "part3.h5, is the right one, run these: 0-2"])


@pytest.mark.parametrize("output", ["npz", "mat", "safetensors", "csv"])
def test_every_format_merges_to_the_bytes_of_a_whole_run(model, sift, output):
    save_packed("x.h5", np.split(sift[:60], 6), labels=list("ababab"), groups=list("ppqqrr"))
    assert_merges_exactly(3, "encode x.h5 -m", model, output=output)


@pytest.mark.parametrize("output", ["h5", "csv"])
def test_assignments(model, sift, output):
    save_packed("x.h5", [sift[:5], sift[:0], sift[5:900], sift[:7]])
    assert_merges_exactly(3, "assign x.h5 -m", model, output=output)


def test_pairs_lose_no_line_to_a_rows_own_item(vectors):
    assert_merges_exactly(3, "kernel", vectors, "--top 1", output="txt")
    assert len(Path("merged.txt").read_text().splitlines()) == len(load(vectors)["names"])


@needs("make")
def test_the_example_makefile_follows_the_files_in_a_folder(sift):
    os.makedirs("my data/sub dir")
    os.symlink("my data", "d")
    np.save("d/sub dir/a b.npy", sift[:50])
    np.save("d/c.npy", sift[50:99])
    make = f"make -j 2 -f {ROOT}/examples/cluster/Makefile INPUT=d SHARDS=1 FIT='-k 1'"
    shell(make)
    shell(f"{make} --question")
    np.save("d/sub dir/a b.npy", sift[:40])
    shell(f"{make} --question", status=1)
    shell(f"{make} --touch")
    shell(f"{make} --question")
    np.save("d/sub dir/new.npy", sift[:30])
    shell(make)
    assert sorted(load("vectors.h5")["counts"]) == [30, 40, 49]
    assert not list(Path().glob("*~"))
