"""Decoding an image as a viewer shows it: upright, on white, and at its true brightness."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base

from fvcli.errors import FvError
from fvcli.extract.extractor import Size
from fvcli.extract.finding import FORMATS
from fvcli.io.source import Source, reading

MAX_PIXELS = 120_000_000  # more than a camera gives; a small file can claim any number
# Pillow keeps 4 bytes a pixel. A plain image is there twice, beside its decoder's buffers, as it is turned
# or made grey. The others are converted more often.
PLAIN_PIXEL_BYTES = 10
OTHER_PIXEL_BYTES = 16
WHITE_IS_ZERO = 0  # a kind of TIFF, common for X-rays


class Header(NamedTuple):
    size: Size  # as stored, which may be on its side
    has_more_frames: bool
    decoding_bytes: int


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Pillow warns of odd metadata, and of sizes that `read_header` checks. Enter this before any thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def read_header(source: Source) -> Header:
    with _opened(source) as image:
        # A camera's MPO is one photograph, followed by its previews or depth maps.
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        pixel_bytes = PLAIN_PIXEL_BYTES if _is_plain(image) else OTHER_PIXEL_BYTES
        return Header(image.size, has_more_frames, pixel_bytes * image.width * image.height)


def decode(source: Source) -> Image.Image:
    """In the mode RGB, L, or F for grey that is deeper than 8 bits. Values run from 0 to 255."""
    with _opened(source) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if _is_plain(image):
            return image
        if image.mode == "F" or image.mode.startswith("I"):
            return _deep_grey(image)
        if image.mode == "CMYK" and image.info.get("icc_profile"):
            return _inks_to_screen(image)
        if image.has_transparency_data:
            return _on_white(image.convert("RGBA"))
        return image.convert("L" if image.mode == "1" else "RGB")


def _is_plain(image: Image.Image) -> bool:
    return image.mode in ("L", "RGB") and not image.has_transparency_data


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    too_large = FvError(f"it has more than {MAX_PIXELS:,} pixels", "Shrink it, or cut it into tiles.")
    with reading(source.name), source.open() as file:
        try:
            image = Image.open(file, formats=list(FORMATS))
        except Image.DecompressionBombError as error:
            raise too_large from error
        except UnidentifiedImageError as error:
            cause = "it is corrupt, or not an image" if source.size else "it is empty"
            raise FvError(cause, f"fvcli reads images in {', '.join(FORMATS)}.") from error
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn everything above 255 white."""
    tiff_tags = getattr(image, "tag_v2", {})
    bits = 12 if tiff_tags.get(Base.BitsPerSample) == (12,) else 16
    white = 1 if image.mode == "F" else 2**bits - 1
    values = np.array(image, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        cause = f"its values run from {values.min():g} to {values.max():g}, so nothing shows which is white"
        raise FvError(cause, "Save it with 8 or 16 bits, or as floats from 0 to 1.")
    if tiff_tags.get(Base.PhotometricInterpretation) == WHITE_IS_ZERO:  # Pillow inverts only 8 bits
        values = white - values
    values /= white / 255
    return Image.fromarray(values)


def _inks_to_screen(image: Image.Image) -> Image.Image:
    """What amounts of ink look like depends on the press, which the image's profile describes."""
    from PIL import ImageCms

    press = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
    return ImageCms.buildTransform(press, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)


def _on_white(image: Image.Image) -> Image.Image:
    """The colours under transparent pixels are arbitrary, and must not count."""
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
