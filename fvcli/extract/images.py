"""Decoding an image as a viewer shows it: upright, on white, and at its true brightness."""

from __future__ import annotations

import io
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fvcli.errors import FvError
from fvcli.extract import samples
from fvcli.extract.options import FORMATS
from fvcli.extract.samples import Samples
from fvcli.io.source import Source, reading

Size = tuple[int, int]  # width and height

MAX_PIXELS = 120_000_000  # more than a camera gives; a small file can claim any number
# Pillow keeps 4 bytes a pixel. A plain image is there twice, beside its decoder's buffers, as it is turned
# or made grey. The others are converted more often.
PLAIN_PIXEL_BYTES = 11
OTHER_PIXEL_BYTES = 16
DECODER_PIXEL_BYTES = {"WEBP": 9, "AVIF": 7, "JPEG2000": 11}  # these keep whole copies of their own
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Header(NamedTuple):
    size: Size  # as stored, which may be on its side
    has_more_frames: bool
    decoding_bytes: int
    is_deep: bool  # it has 16 bits for a value, and does not say how many are in use


class Prepared(NamedTuple):
    """What an extractor makes of one image by itself."""

    size: Size  # of the upright original
    arrays: tuple[np.ndarray, ...]


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """They warn of odd metadata, and of sizes that `read_header` checks. Enter this before any thread."""
    logger = logging.getLogger("tifffile")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.|tifffile|imagecodecs")
            yield
    finally:
        logger.disabled = was_disabled


def read_header(source: Source) -> Header:
    with reading(source.name), source.open() as file:
        image = _open(file, source, whole=False)
        pixels = math.prod(image.size)
        if isinstance(image, Samples):
            is_plain = image.white == 255 and not (image.has_alpha or image.is_negative)
            as_floats = 0 if is_plain else 4 * image.colours + 8
            decoding_bytes = image.stored_bytes + (PLAIN_PIXEL_BYTES + as_floats) * pixels
            return Header(image.size, image.has_more_frames, decoding_bytes, image.white is None)
        # A camera's MPO is one photograph, followed by its previews or depth maps.
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        pixel_bytes = PLAIN_PIXEL_BYTES if _is_plain(image) else OTHER_PIXEL_BYTES
        pixel_bytes += DECODER_PIXEL_BYTES.get(image.format or "", 0)
        return Header(image.size, has_more_frames, source.size + pixel_bytes * pixels, is_deep=False)


def bits_in_use(source: Source) -> int:
    """The least of the usual depths that holds a deep image."""
    with reading(source.name), source.open() as file:
        image = _open(file, source, whole=True)
        assert isinstance(image, Samples)
        return samples.bits_for(image.brightest())


def decode(source: Source, bits: int | None = None) -> Image.Image:
    """In the mode RGB, L, or F for grey that is deeper than 8 bits. Values run from 0 to 255.

    A deep image is white at the top of these `bits`, or else of those that it uses.
    """
    with reading(source.name), source.open() as file:
        image = _open(file, source, whole=True)
        if isinstance(image, Samples):
            image = image.as_image(bits)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if _is_plain(image):
            return image
        if image.mode == "CMYK" and image.info.get("icc_profile"):
            return _inks_to_screen(image)
        if image.has_transparency_data:
            return _on_white(image.convert("RGBA"))
        return image.convert("L" if image.mode == "1" else "RGB")


def resized(source: Source, size: Size, resampling: int, grey: bool, bits: int | None) -> Prepared:
    """For a network: (1 or 3, height, width), from 0 to 255. Other processes run it without PyTorch."""
    image = decode(source, bits)
    small = (image.convert("L") if grey and image.mode == "RGB" else image).resize(size, resampling)
    values = np.atleast_3d(np.asarray(small)).transpose(2, 0, 1)
    if small.mode == "F":  # floats can overshoot
        values = values.clip(0, 255)
    return Prepared(image.size, (np.ascontiguousarray(values),))


def _is_plain(image: Image.Image) -> bool:
    return image.mode in ("L", "RGB", "F") and not image.has_transparency_data


def _open(file: IO[bytes], source: Source, whole: bool) -> Image.Image | Samples:
    """Nothing is decoded yet."""
    is_tiff = file.read(4) in TIFF_SIGNATURES
    file.seek(0)
    image: Image.Image | Samples | None = samples.of_tiff(file, source.size) if is_tiff else None
    if image is None:
        file.seek(0)
        if whole:  # a decoder that reads for itself would report a failing disk as a broken image
            file = io.BytesIO(file.read())
        try:
            image = Image.open(file, formats=list(FORMATS))
        except Image.DecompressionBombError as error:
            raise _too_large() from error
        except UnidentifiedImageError as error:
            cause = "it is corrupt, or not an image" if source.size else "it is empty"
            raise FvError(cause, f"fvcli reads images in {', '.join(FORMATS)}.") from error
        image = samples.of_deep_image(image, file) or image
    if math.prod(image.size) > MAX_PIXELS:
        raise _too_large()
    return image


def _too_large() -> FvError:
    return FvError(f"it has more than {MAX_PIXELS:,} pixels", "Shrink it, or cut it into tiles.")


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
