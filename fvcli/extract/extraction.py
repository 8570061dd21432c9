"""A collection of images and its extractor. It gives descriptors as batches, as a file or as a catalog."""

from __future__ import annotations

import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from fvcli.batch import Batch, Rows
from fvcli.digest import digest
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, listing
from fvcli.extract import file as descriptors
from fvcli.extract import images
from fvcli.extract.extractor import Extractor
from fvcli.extract.file import Contents, Piece
from fvcli.extract.finding import ImageFile, find_images
from fvcli.extract.options import ExtractOptions
from fvcli.extract.sift import DenseSift
from fvcli.io.item_table import ItemTable
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.options import InputOptions
from fvcli.io.read.selection import choose_items
from fvcli.io.read.skipping import Skips, skipped_datasets
from fvcli.io.shards import Shard
from fvcli.io.source import Source
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.scratch import scratch_for
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Result = TypeVar("Result")


class Opened(NamedTuple):
    name: str
    source: Source
    header: images.Header


class Described(NamedTuple):
    """The descriptors of some images, one image after another."""

    values: Any  # (rows, dims); on a card, a tensor
    keypoints: np.ndarray  # (rows, 2) float32, in the pixels of the upright originals
    sizes: np.ndarray  # (images, 2): their widths and heights
    counts: list[int]  # their rows

    def as_batch(self) -> Batch:
        # From the rounded keypoints, so that a row falls in the same cell as when it is read from a file.
        positions = self.keypoints / np.repeat(self.sizes.astype(np.float64), self.counts, axis=0)
        return Batch(Rows(self.values, None, positions), np.cumsum([0, *self.counts], dtype=np.int64))

    def as_piece(self) -> Piece:
        values = self.values if isinstance(self.values, np.ndarray) else self.values.cpu().numpy()
        return {"descriptors": values, "keypoints": self.keypoints, "image_size": self.sizes}


class Extraction(Skips):
    """Opening it reads every image's header, so that most bad files come to light before the long work."""

    def __init__(
        self,
        files: Files,
        arguments: Sequence[str | os.PathLike[str]],
        options: ExtractOptions,
        reading: InputOptions,
        machine: Machine,
        shard: Shard | None = None,
    ) -> None:
        super().__init__(skipping=reading.on_error == "skip")
        self._reading = reading
        self._shard = shard
        found = find_images(files, list(map(os.fspath, arguments)))
        places, self._chosen_table = choose_items(files, ItemTable.of([name for name, _ in found]), reading)
        self._chosen = [found[place] for place in places]
        self._order = {image.name: place for place, image in enumerate(self._chosen)}

        self._extractor = extractor = _extractor(options, machine, shard)
        self.dims = extractor.dims
        self.dtype = extractor.dtype
        # The blocks never depend on the shards, because a network's last digits can depend on its batch.
        step = extractor.block_images
        blocks = [self._chosen[start : start + step] for start in range(0, len(self._chosen), step)]
        if shard:
            blocks = blocks[plan.share(shard, [len(block) for block in blocks])]
        self._blocks = self._open(files, blocks)

        opened = [image for block in self._blocks for image in block]
        counts = np.array([extractor.rows(image.header.size) for image in opened], np.int64)
        self.table = self._chosen_table.take([self._order[image.name] for image in opened]).plus(
            counts=counts
        )
        self.sources = [image.source for image in opened]
        self.stages = Stages().plus("extractor", {"origin": extractor.origin, "options": extractor.options})
        self._require_some()
        if empty := [image.name for image, count in zip(opened, counts, strict=True) if not count]:
            log.warning(
                "too small for any descriptor, and so empty (%d in all): %s", len(empty), listing(empty)
            )
        if stacks := [image.name for image in opened if image.header.has_more_frames]:
            log.warning("only the first frame is described (%d in all): %s", len(stacks), listing(stacks))

    def fingerprint(self) -> str:
        """Of what all the shards of a job must be given. It does not depend on where the files lie."""
        sizes = [(name, os.path.isfile(path) and os.path.getsize(path)) for name, path in self._chosen]
        return digest(sizes, self._chosen_table.columns)

    def batches(
        self, machine: Machine, then: Callable[[Batch], Result], task_bytes: int = 0, held: int = 0
    ) -> Generator[tuple[list[int], Result], None, None]:
        """For each block in order, its images' places in `table`, and what `then` made of their descriptors.

        `then` runs in the worker. It needs `task_bytes` for each image, and `held` bytes throughout.
        """
        return self._map(machine, lambda described: then(described.as_batch()), task_bytes, held)

    def write(self, output: Output, machine: Machine) -> None:
        """The descriptors file."""
        with ExitStack() as stack:
            results = stack.enter_context(closing(self._map(machine, Described.as_piece)))
            pieces: Iterable[Piece] = (piece for _, piece in results)
            if self.skipping:  # the file's layout needs the number of rows, which is known only at the end
                pieces = _staged(stack, output, self._contents(), pieces)
            contents = self._contents()
            descriptors.write(output, contents, pieces)
        skipped = f"; {len(self.skipped)} skipped" if self.skipping else ""
        rows, count = sum(contents.counts), len(contents.counts)
        log.info("%d descriptors of length %d from %d images%s", rows, self.dims, count, skipped)

    def catalog(self, job: Job) -> Catalog:
        """For a command of several passes. The descriptors wait in TMPDIR, in a file without a name."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the job)
        weakref.finalize(job, file.close)
        self.write(_Unnamed(tempfile.gettempdir(), file=file), job.machine)
        given = self._reading  # the file already has the selection and the labels
        rest = InputOptions(
            drop_rows=given.drop_rows,
            grid=given.grid,
            columns=given.columns,
            weights=given.weights,
            on_error=given.on_error,
        )
        catalog = job.catalog([f"/dev/fd/{file.fileno()}"], rest)
        catalog.skipped[:0] = self.skipped
        return catalog

    def _open(self, files: Files, blocks: list[list[ImageFile]]) -> list[list[Opened]]:
        opened: list[list[Opened]] = []
        with images.quiet_decoders(), progress("open", sum(map(len, blocks)), "images") as advance:
            for block in blocks:
                opened.append([])
                for name, path in block:
                    try:
                        source = files.find(path)
                        opened[-1].append(Opened(name, source, images.read_header(source)))
                    except FvError as error:
                        self.reject(name, error)
                    advance(1)
        return opened

    def _require_some(self) -> None:
        if len(self.skipped) >= len(self._chosen) and not self._shard:
            raise FvError("every image was skipped", "Nothing was written.")

    def _map(
        self, machine: Machine, then: Callable[[Described], Result], task_bytes: int = 0, held: int = 0
    ) -> Generator[tuple[list[int], Result], None, None]:
        extractor = self._extractor
        place_of = {name: place for place, name in enumerate(self.table.names)}
        headers = {image.header for block in self._blocks for image in block}
        needs = (header.decoding_bytes + extractor.task_bytes(header.size) for header in headers)
        task_bytes = max(needs, default=1) + extractor.block_images * task_bytes
        with (
            images.quiet_decoders(),
            machine.local.executor(task_bytes, held=held + extractor.held_bytes) as executor,
            progress("extract", len(self.table.names), "images") as advance,
        ):
            done = executor.map(partial(_describe_block, extractor, then), self._blocks)
            for block, (errors, result) in zip(self._blocks, done, strict=True):
                for name, error in errors.items():
                    self.reject(name, error)
                if places := [place_of[image.name] for image in block if image.name not in errors]:
                    yield places, result
                advance(len(block))
        self._require_some()

    def _contents(self) -> Contents:
        """Of the file, with the images that are still good."""
        extractor = self._extractor
        attributes = descriptors.attributes(extractor.origin, extractor.options)
        if self._shard:
            shared = {"origin": extractor.origin, "on_error": self._reading.on_error}
            attributes |= self._shard.attributes(self.fingerprint(), **shared)
        self.skipped.sort(key=lambda skipped: self._order[skipped.name])  # as they are when shards merge
        bad = {name for name, _ in self.skipped}
        table = self.table.take([place for place, name in enumerate(self.table.names) if name not in bad])
        texts = table.without("counts").datasets() | skipped_datasets([self])
        return Contents(attributes, self.dims, self.dtype, table.get("counts").tolist(), texts)


def _extractor(options: ExtractOptions, machine: Machine, shard: Shard | None) -> Extractor:
    if options.network is None:
        return DenseSift(options.sides and max(options.sides))
    if not (find_spec("torch") and find_spec("transformers")):
        raise FvError("--network needs PyTorch and transformers", "Install fvcli with its `deep` extra.")
    from fvcli.extract.network import Network

    size = options.sides and max(options.sides)
    network = Network(options.network, layer=options.layer, size=size, device=machine.backend.device)
    if options.weights not in (None, network.origin["weights"]):
        cause = f"{options.network}: its weights are not those that the file was made with"
        raise FvError(cause, "Give that network's folder with --network.")
    return network


def _describe_block(
    extractor: Extractor, then: Callable[[Described], Result], block: list[Opened]
) -> tuple[dict[str, FvError], Any]:
    errors: dict[str, FvError] = {}
    sizes = {}
    pixels = []
    for image in block:
        try:
            upright = images.decode(image.source)
            if sorted(upright.size) != sorted(image.header.size):  # the file has no room for other rows
                raise FvError(f"{image.source.name}: it changed while it was being read", "Run it again.")
        except FvError as error:
            errors[image.name] = error
        else:
            sizes[image.name] = upright.size
            pixels.append(extractor.prepare(upright))
            del upright  # or it would still be there beside the next one
    if not pixels:
        return errors, None
    features = extractor.describe(pixels)
    values = np.concatenate([one.descriptors for one in features])
    if not np.isfinite(values).all():
        raise FvError(f"{listing(sizes)}: the network gives NaN or infinity", "Check its weights.")
    keypoints = np.concatenate(
        [one.centres * size for one, size in zip(features, sizes.values(), strict=True)]
    )
    counts = [len(one.centres) for one in features]
    return errors, then(Described(values, keypoints.astype(np.float32), np.array([*sizes.values()]), counts))


def _staged(stack: ExitStack, output: Output, contents: Contents, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Take all the `pieces` now, and give them again from files that last as long as the `stack`."""
    scratches = {
        key: stack.enter_context(scratch_for(output, width, dtype))
        for key, ((_, width), dtype) in contents.matrices.items()
    }
    rows = dict.fromkeys(scratches, 0)
    for piece in pieces:
        for key, values in piece.items():
            scratches[key].write(rows[key], 0, values)
            rows[key] += len(values)
    return ({key: values} for key, scratch in scratches.items() for values in scratch.pieces(rows[key]))


@dataclass(frozen=True, kw_only=True)
class _Unnamed(Output):
    """A file in TMPDIR that is already open."""

    file: IO[bytes]

    @property
    def folder(self) -> str:
        return self.target

    @contextmanager
    def publish(self) -> Iterator[IO[bytes]]:
        with self.writing():
            yield self.file
            self.file.flush()
