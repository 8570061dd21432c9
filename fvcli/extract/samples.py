"""TIFF and 16-bit files, read as arrays by tifffile and imagecodecs.

Pillow keeps 8 bits of deep colour, and misreads planes and signs. So it gets only what it reads rightly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from fvcli.errors import FvError
from fvcli.extract.options import BIT_DEPTHS
from fvcli.io.source import corrupt

FULL_16_BITS = 2**16 - 1
MAX_PAGES = 16  # in which to look for a TIFF's image
JPEG2000_HEAD_BYTES = 1 << 20
RESAVE = "Save it as unsigned numbers of 8 or 16 bits, or as floats from 0 to 1."


@dataclass(frozen=True)
class Samples:
    """An image's numbers before they are read, and what its file says that they mean."""

    read: Callable[[], np.ndarray]  # (height, width) or (height, width, channels)
    size: tuple[int, int]  # width and height
    stored_bytes: int
    # None where a file has 16 bits or more for a value. Cameras fill 10, 12 or 14 of them, and do not say so.
    white: float | None = None
    colours: int = 1  # or 3
    has_alpha: bool = True  # whether a channel after the colours is their opacity
    is_premultiplied: bool = False
    is_negative: bool = False  # white is zero, as is common for X-rays
    orientation: Callable[[], int] = lambda: 1  # as EXIF numbers them
    has_more_frames: bool = False

    def brightest(self) -> float:
        return _checked_maximum(self._channels()[0])

    def as_image(self, bits: int | None) -> Image.Image:
        """From 0 to 255, on white. Without `bits`, an open scale is the least that holds this image."""
        values, alpha = self._channels()
        brightest = _checked_maximum(values)
        white = self.white or 2 ** (bits or bits_for(brightest)) - 1
        if brightest > white and self.white:
            raise FvError(f"its values reach {brightest:g}, so nothing shows which is white", RESAVE)
        if brightest > white:
            cause = f"its values reach {brightest:g}, and white is {white} at the {bits} bits in use"
            raise FvError(cause, f"Extract all the images with --bits {bits_for(brightest)}.")
        stays_bytes = values.dtype == np.uint8 and white == 255
        if not stays_bytes or self.is_negative or alpha is not None:
            values = values.astype(np.float32)
            values /= white / 255
            if self.is_negative:
                np.subtract(255, values, out=values)
            if alpha is not None:
                opacity = alpha / np.float32(self.white or 2 ** bits_for(alpha.max()) - 1)
                if not self.is_premultiplied:
                    values *= opacity
                values += 255 * (1 - opacity)
            if stays_bytes or self.colours == 3:  # Pillow has floats for grey alone
                values = np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)
        image = Image.fromarray(values if self.colours == 3 else values[..., 0])
        image.getexif()[Base.Orientation] = self.orientation()
        return image

    def _channels(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The colours (height, width, colours), and the opacity (height, width, 1) if there is one."""
        with _decoding():
            channels = np.atleast_3d(self.read())
        values = channels[..., : self.colours]
        if not self.has_alpha or channels.shape[2] == self.colours:
            return values, None
        alpha = channels[..., self.colours, None]
        return np.where(alpha > 0, values, 0), alpha  # what cannot be seen must not set the scale


def bits_for(brightest: float) -> int:
    """The least of the usual depths that holds this value."""
    if brightest > FULL_16_BITS:
        raise FvError(f"its values reach {brightest:g}, so nothing shows which is white", RESAVE)
    return next(bits for bits in BIT_DEPTHS if brightest < 2**bits)


def _checked_maximum(values: np.ndarray) -> float:
    darkest, brightest = float(values.min()), float(values.max())
    if not darkest >= 0:  # NaN too
        raise FvError(
            f"its values run from {darkest:g} to {brightest:g}, so nothing shows which is black", RESAVE
        )
    return brightest


@contextmanager
def _decoding() -> Iterator[None]:
    """On a damaged file, these libraries raise errors of almost any type."""
    try:
        yield
    except (FvError, MemoryError, OSError):
        raise
    except Exception as error:
        raise corrupt(error) from error


def of_tiff(file: IO[bytes], file_bytes: int) -> Samples | None:
    """None for what is left to Pillow: a first page with a palette, inks, one bit or another colour space."""
    import tifffile
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    with _decoding():
        tiff = tifffile.TiffFile(file, name="image")
        pages: list[Any] = [page.aspage() for page in islice(tiff.pages, MAX_PAGES)]
        page = _main_page(pages)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        is_jpeg_colour = (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
        is_plain = is_grey or is_jpeg_colour or page.photometric == PHOTOMETRIC.RGB
        bits = int(np.max(page.bitspersample))
        if not is_plain or bits == 1 or page.compression == COMPRESSION.OJPEG:
            if page is pages[0] and bits <= 8:
                return None
            kind = getattr(page.photometric, "name", page.photometric)
            raise FvError(f"it is a TIFF of the kind {kind} at {bits} bits", "Save it as grey or RGB.")
        if page.dtype is None or page.dtype.kind not in "uif" or page.dtype == np.int8:
            raise FvError(f"its values are {page.dtype}, so nothing shows which is white", RESAVE)
        if np.add(page.dataoffsets, page.databytecounts).max() > file_bytes:
            raise corrupt("it ends before its pixels do")

        colours = 1 if is_grey else 3
        extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
        has_alpha = extra != EXTRASAMPLE.UNSPECIFIED
        planes, depth, height, width, interleaved = page.shaped
        frames = sum(not (other.is_reduced or other.is_mask) for other in pages)
        stacked = (tiff.imagej_metadata or {}).get(
            "images", 1
        )  # a large stack has only its first page's tags

        def read() -> np.ndarray:
            first = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
            return np.moveaxis(first[..., 0], 0, -1) if planes > 1 else first[0]

        return Samples(
            read,
            (width, height),
            page.nbytes + sum(page.databytecounts),
            white=1 if page.dtype.kind == "f" else 2**bits - 1 if bits < 16 else None,
            colours=colours,
            has_alpha=has_alpha,
            is_premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
            is_negative=page.photometric == PHOTOMETRIC.MINISWHITE,
            orientation=lambda: int(page.tags.valueof("Orientation", 1)),
            has_more_frames=max(frames, depth, stacked) > 1 or planes * interleaved > colours + has_alpha,
        )


def _main_page(pages: list[Any]) -> Any:
    """The first page, unless that is a preview of one below it or after it."""
    first = pages[0]
    below = [page.aspage() for page in islice(first.pages or (), MAX_PAGES)]
    candidates = [first, *below, *(pages if first.is_reduced else ())]
    return max(candidates, key=lambda page: page.imagewidth * page.imagelength)


def of_deep_image(image: Any, file: IO[bytes]) -> Samples | None:
    """For an `image` that Pillow has opened from `file`. None if Pillow reads its depth rightly."""

    def head(length: int = -1) -> bytes:
        file.seek(0)
        return file.read(length)

    def samples(read: Callable[[], np.ndarray], white: float | None = None, **more: Any) -> Samples:
        # A PNG of grey with alpha is RGBA to Pillow, so its caller says how many colours there are.
        more.setdefault("colours", 3 if image.mode.startswith("RGB") else 1)
        return Samples(read, image.size, 4 * (more["colours"] + 1) * math.prod(image.size), white, **more)

    if image.format == "PNG":
        depth, colour_type = head(26)[24:]
        if depth == 16:
            from imagecodecs import png_decode  # it turns a transparent colour into an alpha channel

            def orientation() -> int:
                # EXIF may follow the pixels, and Pillow decodes them all to look for it.
                return image.getexif().get(Base.Orientation, 1) if b"eXIf" in head() else 1

            colours = 3 if colour_type & 2 else 1
            return samples(lambda: png_decode(head()), colours=colours, orientation=orientation)
    elif image.format == "JPEG2000":
        _, _, size_marker = head(JPEG2000_HEAD_BYTES).partition(b"\xff\x4f\xff\x51")
        if len(size_marker) <= 38:
            raise corrupt("it does not give its depth")
        is_signed, bits = divmod(size_marker[38], 128)  # the first component's, less one
        if bits >= 8 or is_signed:
            from imagecodecs import jpeg2k_decode

            white = None if bits + 1 >= 16 else 2 ** (bits + 1 - is_signed) - 1
            return samples(lambda: jpeg2k_decode(head(), planar=False), white)
    elif image.format == "PPM":
        decoder, _, start, settings = image.tile[0]
        stated = settings[-1] if decoder != "raw" else FULL_16_BITS
        if image.mode == "F":
            return samples(lambda: np.asarray(image), white=1)
        if image.mode == "I":  # Pillow stretches any other maximum to 16 bits
            return samples(lambda: np.asarray(image), None if stated == FULL_16_BITS else FULL_16_BITS)
        if decoder != "raw" and stated == FULL_16_BITS:
            return samples(lambda: _ppm_colours(head()[start:], image.size, is_text=decoder == "ppm_plain"))
    return None


def _ppm_colours(body: bytes, size: tuple[int, int], is_text: bool) -> np.ndarray:
    width, height = size
    values = np.array(body.split(), np.uint16) if is_text else np.frombuffer(body, ">u2", 3 * width * height)
    return values.reshape(height, width, 3)
