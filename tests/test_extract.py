"""extract without a network: dense SIFT, reading images, and the file."""

import io
import os
import shutil
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage import data
from support import ROOT, fails, load, needs, read, run

from fvcli.batch import Rows
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.extract import file as descriptors
from fvcli.extract import sift
from fvcli.extract.extraction import Extraction
from fvcli.extract.finding import are_images
from fvcli.extract.images import decode
from fvcli.extract.options import ExtractOptions
from fvcli.io.read.files import Files
from fvcli.io.read.options import InputOptions
from fvcli.io.shards import Shard, complete_set
from fvcli.io.write.publish import Output

IMAGES = ROOT / "sample_data" / "images"
GREY = data.camera()[100:170, 200:290]  # 90 wide and 70 high
COLOUR = data.astronaut()[100:170, 200:290]
ORIENTATION = 0x0112


def extracted(*arguments, to="out.h5", threads=1, shard=None, size=None, **reading):
    job = Job(Output(to, kind="descriptors"), Machine(threads=threads), shard)
    extraction = Extraction(
        job.files, arguments, ExtractOptions(size=size), InputOptions(**reading), job.machine, shard
    )
    extraction.write(job.start(), job.machine)
    return load(to)


def save(path, pixels=GREY, **options):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write(path, content):
    with open(path, "wb") as file:
        file.write(content)
    return path


def content(path):
    with open(path, "rb") as file:
        return file.read()


def decoded(path):
    return np.asarray(decode(Files().find(path)), np.float64)


def merge(*paths):
    descriptors.merge(complete_set(list(map(Files().find, paths))), Output("merged.h5"), 1 << 28)


def truncated_jpeg():
    stream = io.BytesIO()
    Image.fromarray(COLOUR).save(stream, "JPEG")
    return stream.getvalue()[:-500]


def png_that_claims(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(99)))


@needs("vl")
@pytest.mark.parametrize(("cell", "step"), [(4, 4), (6, 4), (5, 3)])
def test_descriptors_and_their_places_are_vlfeats(cell, step):
    from dense_sift import vlfeat_level

    expected, centres = vlfeat_level(GREY, cell, step)
    found = sift.describe_level(GREY, cell, step)
    np.testing.assert_allclose(found.centres * (90, 70), centres + 0.5)
    # Half a step is rounding. The rest is VLFeat's arctangent, which is off by up to 0.006 radians: that
    # moves 0.008 of a value of up to 512 to the next direction.
    errors = np.abs(found.descriptors - np.minimum(512 * expected, 255))
    assert errors.max() < 0.5 + 0.008 * 512
    assert errors.mean() < 0.35


def test_a_texture_at_twice_the_scale_comes_back_an_octave_later():
    small = np.asarray(sift.shrink(Image.fromarray(data.brick()[:160, :160]).convert("F"), (80, 80)))
    coarse = sift.describe_level(small).descriptors
    start = sift.DenseSift().rows((160, 160)) - sift.DenseSift().rows((80, 80))
    found = sift.describe_pyramid(data.brick()[:160, :160].astype(np.float32)).descriptors
    np.testing.assert_array_equal(found[start : start + len(coarse)], coarse)


def test_flat_patches_are_zero_and_dim_ones_are_not():
    assert not sift.describe_pyramid(np.full((70, 90), 200.3, np.float32)).descriptors.any()
    bright = sift.describe_level(GREY.astype(np.float32)).descriptors
    np.testing.assert_array_equal(sift.describe_level(GREY / np.float32(16)).descriptors, bright)


def test_keypoints_are_in_the_pixels_of_the_original():
    picture = np.zeros((300, 500), np.uint8)
    picture[95:105, 395:405] = 255
    found = extracted(save("dot.png", picture), size=250)
    assert found["image_size"].tolist() == [[500, 300]]
    finest = len(sift.describe_level(np.zeros((150, 250))).descriptors)
    lit = found["keypoints"][:finest][found["descriptors"][:finest].any(axis=1)]
    np.testing.assert_allclose(lit.mean(axis=0), (400, 100), atol=sift.STEP)


def test_size_only_shrinks():
    whole = extracted(save("a.png"))["descriptors"]
    np.testing.assert_array_equal(extracted("a.png", size=5000)["descriptors"], whole)
    assert 0 < len(extracted("a.png", size=45)["descriptors"]) < len(whole) / 4


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("deep.png", GREY * np.uint16(257), GREY),
        ("deep.pgm", GREY * np.uint16(257), GREY),
        ("big_endian.tif", (GREY * np.uint16(257)).astype(">u2"), GREY),
        ("fine.png", GREY.astype(np.uint16), GREY / 257),
        ("float.tif", GREY / np.float32(255), GREY),
        ("bits.png", GREY > 100, (GREY > 100) * 255),
        ("palette.png", Image.fromarray(GREY).convert("P"), np.dstack([GREY] * 3)),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        (
            "clear.png",
            np.dstack([COLOUR, (GREY > 99) * np.uint8(255)]),
            COLOUR | ((GREY <= 99) * 255)[..., None],
        ),
    ],
)
def test_every_kind_of_pixel_keeps_its_meaning(name, picture, expected):
    np.testing.assert_allclose(decoded(save(name, picture)), expected, atol=1e-4)


def test_a_cmyk_jpeg_is_not_a_negative():
    assert (
        np.abs(decoded(save("a.jpg", Image.fromarray(COLOUR).convert("CMYK"), quality=98)) - COLOUR).mean()
        < 2
    )


def test_a_cmyk_image_goes_through_its_profile():
    # The least ICC profile: one table, by which the coloured inks do nothing to a grey of lightness 50.
    ramp = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += 4 * ramp + 8 * bytes([128, 128, 128, 0, 128, 128]) + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    inks = Image.fromarray(COLOUR).convert("CMYK")
    assert abs(np.median(decoded(save("a.tif", inks, icc_profile=profile))) - 119) <= 1
    with pytest.raises(FvError, match="corrupt"):
        decoded(save("b.tif", inks, icc_profile=b"no profile"))


def test_a_deep_tiff_may_count_from_white():
    plain = content(save("a.tif", GREY * np.uint16(257)))
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    np.testing.assert_allclose(
        decoded(write("b.tif", plain.replace(black_is_zero, white_is_zero))), 255 - GREY
    )


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_exif_turns_an_image_upright(suffix):
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # to be turned clockwise
    path = save(f"side.{suffix}", np.rot90(COLOUR), exif=exif)
    assert np.abs(decoded(path) - COLOUR).mean() < 6  # what JPEG loses
    with Image.open(path) as image:
        upright = extracted(save("upright.png", ImageOps.exif_transpose(image)), to="upright.h5")
    found = extracted(path)
    assert found["image_size"].tolist() == [[90, 70]]
    for key in ("descriptors", "keypoints"):
        np.testing.assert_array_equal(found[key], upright[key])


@pytest.mark.parametrize(
    ("bad", "saying"),
    [
        (b"", "it is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 99 99\n", "not an image"),
        (truncated_jpeg(), "truncated"),
        (png_that_claims(12_000), "more than 120,000,000 pixels"),
        (png_that_claims(2_000_000), "more than 120,000,000 pixels"),
    ],
    ids=["empty", "postscript", "truncated", "large", "absurd"],
)
def test_a_bad_image_stops_the_job_or_is_recorded(bad, saying):
    good = extracted(save("in/a.png"), save("in/c.png", COLOUR), to="good.h5")
    write("in/b.jpg", bad)
    with pytest.raises(FvError, match=f"b.jpg: .*{saying}"):
        extracted("in")
    assert not os.path.exists("out.h5")
    found = extracted("in", on_error="skip")
    assert found.pop("skipped_names") == ["b.jpg"]
    assert saying in found.pop("skipped_reasons")[0]
    np.testing.assert_equal(found, good)
    with pytest.raises(FvError, match="every image was skipped"):
        extracted("in/b.jpg", on_error="skip")


def test_floats_of_unknown_range_are_refused():
    with pytest.raises(FvError, match="nothing shows which is white"):
        extracted(save("a.tif", GREY.astype(np.float32)))


def test_names_are_paths_under_the_folder_that_holds_the_arguments():
    for path in ("top/ref/10.png", "top/ref/9.png", "top/query/9.PNG"):
        save(path)
    assert extracted("top/")["names"] == ["query/9.PNG", "ref/9.png", "ref/10.png"]
    assert extracted("top/ref")["names"] == ["9.png", "10.png"]
    assert extracted("top/ref", "top/query/9.PNG")["names"] == ["ref/9.png", "ref/10.png", "query/9.PNG"]
    write("list.txt", b"# two\ntop/ref/10.png\ntop/query/9.PNG\n")
    assert extracted("@list.txt", folder_labels=True)["labels"] == ["ref", "query"]
    assert extracted("top", select=("*/9.*",))["names"] == ["query/9.PNG", "ref/9.png"]
    with pytest.raises(FvError, match="given twice"):
        extracted("top", "top/ref")


def test_nothing_in_a_folder_is_passed_over_in_silence(caplog):
    save("in/no_suffix", format="PNG")
    save("in/speck.png", GREY[:5, :60])
    save("in/stack.tif", save_all=True, append_images=[Image.fromarray(GREY)])
    write("in/notes.txt", b"notes")
    found = extracted("in")
    assert found["names"] == ["no_suffix", "speck.png", "stack.tif"]
    assert found["offsets"][1] == found["offsets"][2] > 0
    others, empty, stacks = (
        record.getMessage() for record in caplog.records if record.levelname == "WARNING"
    )
    assert others == "left out 1 file that is not an image: in/notes.txt"
    assert empty.startswith("too small") and empty.endswith("speck.png")
    assert stacks.startswith("only the first frame") and stacks.endswith("stack.tif")
    assert [len(rows) > 0 for rows in read("out.h5").values()] == [True, False, True]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_threads_and_shards_give_the_same_bytes(on_error):
    shutil.copytree(IMAGES / "brick", "in/brick")
    save("in/odd/speck.png", GREY[:5, :5])
    if on_error == "skip":
        write("in/brick/03.jpg", truncated_jpeg())
        write("in/brick/04.jpg", b"")
    options = {"size": 48, "on_error": on_error, "folder_labels": True}
    extracted("in", **options)
    extracted("in", to="threads.h5", threads=3, **options)
    assert content("threads.h5") == content("out.h5")
    for count in (2, 15):  # the second has more shards than images
        paths = [f"{number}of{count}.h5" for number in range(count)]
        for number, path in enumerate(paths):
            extracted("in", to=path, shard=Shard(number, count), **options)
        merge(*paths)
        assert content("merged.h5") == content("out.h5")


def test_shards_of_other_images_do_not_merge():
    extracted(save("a/1.png"), to="0.h5", shard=Shard(0, 2))
    extracted(save("b/1.png", COLOUR), to="1.h5", shard=Shard(1, 2))
    with pytest.raises(FvError, match="another input list"):
        merge("0.h5", "1.h5")


def test_from_a_folder_to_vectors():
    assert run("extract", IMAGES, "--folder-labels").stdout == "images.descriptors.h5\n"
    with h5py.File("images.descriptors.h5") as file:
        assert file["descriptors"].chunks is None
    run("fit-gmm images.descriptors.h5 -k 8 --root --pca 32 --sample 5000 -o model.h5")
    run("encode images.descriptors.h5 -m model.h5 --pyramid 1x1,2x1 -o vectors.h5")
    found = load("vectors.h5")
    similarities = found["vectors"] @ found["vectors"].T - 2 * np.eye(36)
    labels = np.array(found["labels"])
    assert (labels[similarities.argmax(axis=1)] == labels).mean() > 0.85


def test_what_cannot_work_is_refused_before_the_work():
    fails("extract", IMAGES, "--layer 2", saying="--layer is for a network", status=2)
    write("large.png", png_that_claims(10_000))
    fails("extract large.png --memory 200M", saying="--memory is 200M")


def test_batches_and_the_catalog_give_what_the_file_would():
    save("in/cat/a.png", COLOUR)
    write("in/cat/b.jpg", truncated_jpeg())
    save("in/dog/c.png", GREY[:40])
    reading = InputOptions(folder_labels=True, on_error="skip")
    job = Job(Output("unused.h5"), Machine(threads=2))
    streamed, kept = (Extraction(job.files, ["in"], ExtractOptions(), reading, job.machine) for _ in range(2))
    places, batches = zip(*streamed.batches(job.machine, lambda batch: batch), strict=True)
    catalog = kept.catalog(job)
    catalog.require(128, positions=True)
    assert np.concatenate(places).tolist() == [0, 2]
    assert catalog.labels == ["cat", "dog"]
    assert [name for name, _ in catalog.skipped] == [name for name, _ in streamed.skipped] == ["cat/b.jpg"]
    assert catalog.stages["extractor"] == streamed.stages["extractor"]
    stored = Rows.join([item.read(0, item.rows) for item in catalog.items])
    np.testing.assert_equal(tuple(Rows.join([batch.rows for batch in batches])), tuple(stored))


def test_images_are_told_from_descriptors():
    save("photos/a.png")
    write("photos/labels.csv", b"a.png,cat")
    save("no_suffix", format="JPEG")
    save("both/a.png")
    np.save("both/a.npy", np.ones((3, 2)))
    assert are_images(Files(), ["photos", "no_suffix", "missing.jpg"])
    assert not are_images(Files(), ["both", "both/a.npy", "photos/labels.csv", "missing.h5::x"])
    with pytest.raises(FvError, match="photos gives images, and both does not"):
        are_images(Files(), ["photos", "both"])


def test_stored_options_come_back_under_the_given_ones():
    origin = {"network": "vit", "weights": "abc", "layer": "final"}
    stage = {"origin": origin, "options": {"network": "vit", "size": "32x48", "bits": 12}}
    assert ExtractOptions.of(stage) == ExtractOptions("vit", None, "32x48", 12, "abc")
    assert ExtractOptions.of(stage, network="here", size="64X64") == ExtractOptions(
        "here", None, 64, 12, "abc"
    )
    assert ExtractOptions.of({"origin": {"descriptor": "dense SIFT"}}) == ExtractOptions()
    with pytest.raises(FvError, match="Add --network"):
        ExtractOptions.of({"origin": origin})
