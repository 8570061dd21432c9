"""extract without a network: dense SIFT, reading images, and the file."""

import errno
import io
import itertools
import os
import shutil
import struct
import sys
import zlib

import h5py
import imagecodecs
import numpy as np
import plain_sift
import pytest
import tifffile
from PIL import Image, ImageOps
from skimage import data
from support import ROOT, fails, load, needs, read, run

from fvcli.batch import Rows
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.extract import sift
from fvcli.extract.extraction import Extraction
from fvcli.extract.extractor import Described
from fvcli.extract.finding import are_images
from fvcli.extract.images import decode
from fvcli.extract.options import ExtractOptions
from fvcli.extract.workers import preparing
from fvcli.io.read.files import Files
from fvcli.io.read.options import InputOptions
from fvcli.io.shards import Shard
from fvcli.io.source import MachineError, Source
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
    extraction.write(job)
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


def decoded(path, bits=None):
    return np.asarray(decode(Files().find(path), bits), np.float64)


def merge(*paths):
    run("merge", *paths, "-o merged.h5")


def truncated_jpeg():
    stream = io.BytesIO()
    Image.fromarray(COLOUR).save(stream, "JPEG")
    return stream.getvalue()[:-500]


def png_that_claims(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(99)))


def described(grey):
    return Described(*sift.describe(grey.astype(np.float32), grey.shape[::-1]), None, None)


@needs("vl")
def test_descriptors_and_their_places_are_vlfeats():
    from dense_sift import vlfeat_level

    expected, centres = vlfeat_level(GREY)
    found = described(GREY)
    np.testing.assert_allclose(found.keypoints[: len(centres)], centres + 0.5)
    # Half a step is rounding. The rest is VLFeat's arctangent, which is off by up to 0.006 radians: that
    # moves 0.008 of a value of up to 512 to the next direction.
    errors = np.abs(found.values[: len(expected)] - np.minimum(512 * expected, 255))
    assert errors.max() < 0.5 + 0.008 * 512
    assert errors.mean() < 0.35


@pytest.mark.parametrize(("height", "width"), [(13, 13), (14, 300), (301, 16), (70, 90), (333, 402)])
def test_every_level_is_the_plain_computation_on_pillows_pyramid(height, width):
    picture = data.camera()[:height, :width].astype(np.float32)
    picture[height // 2 :, : width // 2] = 30  # a flat part, and sharp edges that reach a byte's limit
    image = Image.fromarray(picture)
    sizes = [(round(width / 2 ** (level / 3)), round(height / 2 ** (level / 3))) for level in range(20)]
    resized = (image.resize(size, Image.Resampling.BILINEAR) for size in sizes if min(size) >= 13)
    levels = [plain_sift.describe_level(np.asarray(level)) for level in resized]
    descriptors, centres = map(np.concatenate, zip(*levels, strict=True))
    found = described(picture)
    errors = np.abs(found.values.astype(int) - descriptors)
    assert errors.max() <= 1
    assert errors.mean() < 0.002
    np.testing.assert_array_equal(found.keypoints, (centres * (width, height)).astype(np.float32))


def test_flat_patches_are_zero_and_dim_ones_are_not():
    assert not described(np.full((400, 600), 254.3)).values.any()
    np.testing.assert_array_equal(described(GREY / 16).values, described(GREY).values)


def test_keypoints_are_in_the_pixels_of_the_original():
    picture = np.zeros((300, 500), np.uint8)
    picture[95:105, 395:405] = 255
    found = extracted(save("dot.png", picture), size=250)
    assert found["image_size"].tolist() == [[500, 300]]
    finest = 35 * 60
    lit = found["keypoints"][:finest][found["descriptors"][:finest].any(axis=1)]
    np.testing.assert_allclose(lit.mean(axis=0), (400, 100), atol=sift.CELL)


def test_size_only_shrinks():
    whole = extracted(save("a.png"))["descriptors"]
    np.testing.assert_array_equal(extracted("a.png", size=5000)["descriptors"], whole)
    assert 0 < len(extracted("a.png", size=45)["descriptors"]) < len(whole) / 4
    np.testing.assert_array_equal(
        extracted("a.png", size="35x99")["descriptors"], extracted("a.png", size=45)["descriptors"]
    )


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("deep.png", GREY * np.uint16(257), GREY),
        ("deep.pgm", GREY * np.uint16(257), GREY),
        ("big_endian.tif", (GREY * np.uint16(257)).astype(">u2"), GREY),
        ("fine.png", GREY + np.uint16(40_000), (GREY + 40_000.0) / 257),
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


def deep(picture, bits):
    return np.rint(picture * ((2**bits - 1) / 255)).astype(np.uint16)


def save_deep(path, values, **options):
    if path.endswith("tif"):
        tifffile.imwrite(path, values, **options)
    elif path.endswith("pnm"):
        write(path, b"P%d 90 70 65535\n" % (values.ndim + 3) + values.astype(">u2").tobytes())
    else:
        write(
            path,
            imagecodecs.png_encode(values) if path.endswith("png") else imagecodecs.jpeg2k_encode(values),
        )
    return path


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm", "jp2"])
def test_any_depth_in_sixteen_bits_is_the_same_picture(suffix):
    for picture, bits in itertools.product((GREY, COLOUR), (8, 10, 12, 14, 16)):
        np.testing.assert_allclose(decoded(save_deep(f"a.{suffix}", deep(picture, bits))), picture, atol=0.13)


def test_a_given_depth_is_kept_to():
    np.testing.assert_allclose(decoded(save_deep("a.png", deep(GREY, 10)), bits=12), GREY / 4, atol=0.1)
    with pytest.raises(FvError, match="--bits 10"):
        decoded("a.png", bits=8)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzw"}, {"tile": (32, 32), "byteorder": ">"}, {"bigtiff": True}]
)
def test_a_tiff_may_lie_in_planes(bits, options):
    planes = np.moveaxis(COLOUR if bits == 8 else deep(COLOUR, 16), 2, 0)
    np.testing.assert_array_equal(decoded(save_deep("a.tif", planes, photometric="rgb", **options)), COLOUR)


def test_the_compressions_of_slides_and_scans():
    assert np.abs(decoded(save_deep("a.tif", COLOUR, compression="jpeg", tile=(32, 32))) - COLOUR).mean() < 4
    np.testing.assert_array_equal(decoded(save("b.tif", GREY > 99, compression="group4")), (GREY > 99) * 255)


@pytest.mark.parametrize("below", [True, False])
def test_a_tiffs_thumbnail_is_passed_over(below, caplog):
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(COLOUR[::4, ::4], subfiletype=1, subifds=int(below))
        tiff.write(COLOUR)
    np.testing.assert_array_equal(decoded("a.tif"), COLOUR)
    assert extracted("a.tif")["image_size"].tolist() == [[90, 70]]
    assert "first frame" not in caplog.text


def test_deep_transparency_is_laid_on_white():
    hidden = GREY <= 99
    keyed = save("keyed.png", np.where(hidden, np.uint16(60_000), deep(GREY, 12)), transparency=60_000)
    np.testing.assert_allclose(decoded(keyed), np.where(hidden, 255, GREY), atol=0.1)
    halved = np.dstack([deep(COLOUR, 16) // 2, np.full(GREY.shape, 2**15, np.uint16)])
    found = decoded(save_deep("a.tif", halved, extrasamples=["assocalpha"]), bits=16)
    np.testing.assert_allclose(found, COLOUR / 2 + 127.5, atol=0.51)


@pytest.mark.parametrize(
    "values", [GREY.view(np.int8), GREY - np.int16(99), GREY * np.int32(999), GREY * np.float32("nan")]
)
def test_values_without_a_known_black_and_white_are_refused(values):
    with pytest.raises(FvError, match="nothing shows which is"):
        decoded(save_deep("a.tif", values))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jp2", "a.pnm"])
def test_a_damaged_deep_file_is_a_clear_error(name):
    whole = content(save_deep(name, deep(COLOUR, 12)))
    for length in (5, 9, 30, 100, len(whole) // 2):
        with pytest.raises(FvError):
            decoded(write(name, whole[:length]))


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.jp2"])
def test_a_failing_disk_is_no_broken_image(name, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, length=-1):
            if length < 0 or self.tell() + length > 1500:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(length)

        def readinto(self, buffer):
            return self.read()

    data = content(save(name, COLOUR))
    monkeypatch.setattr(Source, "open", lambda source: Failing(data))
    with pytest.raises(MachineError):
        extracted(name, on_error="skip")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_deep_image_is_turned_upright_too(suffix):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    np.testing.assert_allclose(decoded(save(f"a.{suffix}", np.rot90(deep(GREY, 16)), exif=exif)), GREY)


def test_a_large_webp_is_counted_with_its_decoders_copies():
    save("a.webp", Image.new("RGB", (4000, 3000)), lossless=True, method=0)  # it peaks at 18 bytes a pixel
    fails("extract a.webp --size 64 --memory 100M", saying="--memory is 100M")


def test_avif_is_read():
    assert np.abs(decoded(save("a.avif", COLOUR, quality=95)) - COLOUR).mean() < 4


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
        decoded(write("b.tif", plain.replace(black_is_zero, white_is_zero))), 255 - GREY, atol=1e-4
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
    os.mkfifo("in/pipe.jpg")
    found = extracted("in")
    assert found["names"] == ["no_suffix", "speck.png", "stack.tif"]
    assert found["offsets"][1] == found["offsets"][2] > 0
    others, empty, stacks = (
        record.getMessage() for record in caplog.records if record.levelname == "WARNING"
    )
    assert others == "left out 2 files that are not images: in/notes.txt, in/pipe.jpg"
    assert empty.startswith("too small") and empty.endswith("speck.png")
    assert stacks.startswith("only the first frame") and stacks.endswith("stack.tif")
    assert [len(rows) > 0 for rows in read("out.h5").values()] == [True, False, True]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_threads_processes_and_shards_give_the_same_bytes(on_error, monkeypatch):
    shutil.copytree(IMAGES / "brick", "in/brick")
    save("in/odd/speck.png", GREY[:5, :5])
    if on_error == "skip":
        write("in/brick/03.jpg", truncated_jpeg())
        write("in/brick/04.jpg", b"")
    options = {"size": 48, "on_error": on_error, "folder_labels": True}
    extracted("in", **options)
    extracted("in", to="threads.h5", threads=3, **options)
    with monkeypatch.context() as patch:
        patch.setattr("fvcli.extract.extraction.MIN_ROWS_FOR_PROCESSES", 0)
        patch.setattr("fvcli.extract.extraction.SIFT_BLOCK_ROWS", 1000)
        patch.setattr(sift, "describe", None)  # so only another process can do it
        extracted("in", to="processes.h5", threads=2, **options)
    assert content("threads.h5") == content("processes.h5") == content("out.h5")
    for count in (2, 15):  # the second has more shards than images
        paths = [f"{number}of{count}.h5" for number in range(count)]
        for number, path in enumerate(paths):
            extracted("in", to=path, shard=Shard(number, count), **options)
        merge(*paths)
        assert content("merged.h5") == content("out.h5")


def test_a_process_that_dies_stops_the_job():
    source = Files().find(save("a.png"))
    with preparing(sys.exit, processes=1) as prepare, pytest.raises(MachineError, match=r"a\.png has ended"):
        prepare([source])


def test_shards_of_other_images_do_not_merge():
    extracted(save("a/1.png"), to="0.h5", shard=Shard(0, 2))
    extracted(save("b/1.png", COLOUR), to="1.h5", shard=Shard(1, 2))
    fails("merge 0.h5 1.h5 -o merged.h5", saying="stale")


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
