"""A collection of images and its extractor. It gives descriptors as batches, as a file or as a catalog."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fvcli.batch import Batch
from fvcli.digest import digest
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, listing
from fvcli.extract import file as descriptors
from fvcli.extract import images
from fvcli.extract.extractor import Described, Extractor
from fvcli.extract.file import Contents, Piece
from fvcli.extract.finding import ImageFile, find_images
from fvcli.extract.options import BIT_DEPTHS, ExtractOptions
from fvcli.extract.sift import DenseSift
from fvcli.extract.workers import CHUNK_IMAGES, PROCESS_BYTES, BlockPreparer, preparing
from fvcli.io.item_table import ItemTable
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.opening import open_catalog
from fvcli.io.read.options import InputOptions
from fvcli.io.read.selection import choose_items
from fvcli.io.read.skipping import Skips, skipped_datasets
from fvcli.io.shards import Shard
from fvcli.io.source import DAMAGED, MachineError, Source
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.result import write_result, write_temporary
from fvcli.io.write.scratch import scratch_for
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Result = TypeVar("Result")
Thing = TypeVar("Thing")
IN_TMPDIR = Output("-")  # which has no folder of its own for scratch files
CARD_TASKS = 4  # enough to decode, compute and write at one time
MIN_ROWS_FOR_PROCESSES = 2_500_000  # of dense SIFT, to repay their start: about 250 small images
SIFT_BLOCK_ROWS = 100_000
PROBED_IMAGES = 32  # of the whole collection, by each shard


class Opened(NamedTuple):
    name: str
    source: Source
    header: images.Header


class Resources(NamedTuple):
    machine: Machine
    task_bytes: int
    held: int
    processes: int  # that prepare the images, if the tasks' own threads do not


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
        found = find_images(files, [os.fspath(argument) for argument in arguments])
        places, self._chosen_table = choose_items(files, ItemTable.of([name for name, _ in found]), reading)
        self._chosen = [found[place] for place in places]
        self.paths = [image.path for image in self._chosen]  # of all the shards
        self._order = {image.name: place for place, image in enumerate(self._chosen)}

        self._extractor = extractor = _extractor(options, machine)
        self.dims = extractor.dims
        self.dtype = extractor.dtype
        # The blocks never depend on the shards, because a network's last digits can depend on its batch.
        blocks = _cut(self._chosen, extractor.block_images)
        if shard:
            blocks = blocks[plan.share(shard, [len(block) for block in blocks])]
        self._blocks = self._open(files, blocks)

        opened = [image for block in self._blocks for image in block]
        counts = np.array([extractor.rows(image.header.size) for image in opened], np.int64)
        self.table = self._chosen_table.take([self._order[image.name] for image in opened]).plus(
            counts=counts
        )
        self._is_long_sift = isinstance(extractor, DenseSift) and counts.sum() >= MIN_ROWS_FOR_PROCESSES
        if self._is_long_sift:  # a block costs this process the same, and SIFT's bytes do not depend on it
            self._blocks = _cut(opened, min(max(SIFT_BLOCK_ROWS // counts.max(initial=1), 1), CHUNK_IMAGES))
        self.block_images = max(map(len, self._blocks), default=0)  # in the largest block
        self.sources = [image.source for image in opened]
        self._require_some()
        self._bits = options.bits
        if extractor.sees_brightness and not options.bits:
            self._bits = self._measure_bits(files, opened, machine)
        self._options = extractor.options | ({"bits": self._bits} if self._bits else {})
        self.stages = Stages().plus("extractor", {"origin": extractor.origin, "options": self._options})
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

        `then` runs in the worker. It needs `task_bytes` for a block, and `held` bytes throughout.
        """
        return self._map(machine, lambda described: then(described.as_batch()), task_bytes, held)

    def write(self, job: Job) -> None:
        """Make the descriptors file the job's output."""
        job.depend_on(self.paths)
        output = job.start()
        with ExitStack() as stack:
            pieces = self._pieces(stack, job.machine, output)
            contents = self._contents(job.shard)
            write_result(output, contents.result, pieces)
        skipped = f"; {len(self.skipped)} skipped" if self.skipping else ""
        rows, count = sum(contents.counts), len(contents.counts)
        log.info("%d descriptors of length %d from %d images%s", rows, self.dims, count, skipped)

    def catalog(self, job: Job) -> Catalog:
        """For a command of several passes. The descriptors wait in TMPDIR, in a file without a name."""
        job.depend_on(self.paths)
        file = job.enter(tempfile.TemporaryFile())  # noqa: SIM115 (closed with the job)
        with ExitStack() as stack:
            pieces = self._pieces(stack, job.machine, IN_TMPDIR)
            try:
                write_temporary(file, self._contents().result, pieces, job.machine.threads)
            except OSError as error:
                cause = f"cannot keep the descriptors in {tempfile.gettempdir()}: {error.strerror}"
                raise MachineError(cause, "Point TMPDIR at a disk with more room.") from error
        given = self._reading  # the file already has the selection and the labels
        rest = InputOptions(
            drop_rows=given.drop_rows,
            grid=given.grid,
            columns=given.columns,
            weights=given.weights,
            on_error=given.on_error,
        )
        catalog = open_catalog(Files(), [f"/dev/fd/{file.fileno()}"], rest)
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

    def _measure_bits(self, files: Files, opened: list[Opened], machine: Machine) -> int | None:
        """One depth for all the deep images: scaled each by itself, a dim one would pass for a bright one."""
        if self._shard:  # all must find the same depth, but a collection without any need not be read whole
            probes = self._chosen[:: max(len(self._chosen) // PROBED_IMAGES, 1)]
            if any(image.header.is_deep for image in (*opened, *_readable(files, probes))):
                opened = list(_readable(files, self._chosen))
        deep = [image for image in opened if image.header.is_deep]
        if not deep:
            return None
        bits = BIT_DEPTHS[0]
        with (
            images.quiet_decoders(),
            machine.local.executor(max(image.header.decoding_bytes for image in deep)) as executor,
            progress("scale", len(deep), "images") as advance,
        ):
            for found in executor.map(_bits_in_use, deep):
                bits = max(bits, found)
                advance(1)
                if bits == BIT_DEPTHS[-1]:
                    break
        log.info("the 16-bit images use %d bits, so %d is white", bits, 2**bits - 1)
        return bits

    def _require_some(self) -> None:
        if len(self.skipped) >= len(self._chosen) and not self._shard:
            raise FvError("every image was skipped", "Nothing was written.")

    def _map(
        self, machine: Machine, then: Callable[[Described], Result], task_bytes: int = 0, held: int = 0
    ) -> Generator[tuple[list[int], Result], None, None]:
        extractor = self._extractor
        place_of = {name: place for place, name in enumerate(self.table.names)}
        resources = self._resources(machine.local, task_bytes, held + extractor.held_bytes)
        with (
            images.quiet_decoders(),
            extractor.running(),
            preparing(extractor.preparer(self._bits), resources.processes) as prepare,
            resources.machine.executor(resources.task_bytes, held=resources.held) as executor,
            progress("extract", len(self.table), "images") as advance,
        ):
            done = executor.map(partial(_describe_block, extractor, prepare, then), self._blocks)
            for block, (errors, result) in zip(self._blocks, done, strict=True):
                for name, error in errors.items():
                    self.reject(name, error)
                if places := [place_of[image.name] for image in block if image.name not in errors]:
                    yield places, result
                advance(len(block))
        self._require_some()

    def _resources(self, machine: Machine, task_bytes: int, held: int) -> Resources:
        """Use processes where they repay their start, and the memory holds two or more."""
        extractor = self._extractor
        headers = {image.header for block in self._blocks for image in block}
        decoding_bytes = max((header.decoding_bytes for header in headers), default=0)
        task_bytes += max(
            (extractor.task_bytes(header.size, self.block_images) for header in headers), default=1
        )
        process_bytes = PROCESS_BYTES + decoding_bytes
        if not extractor.on_card:
            machine = replace(machine, threads=min(machine.threads, len(self._blocks) or 1))
        has_room = machine.threads > 1 and held + 2 * (task_bytes + process_bytes) <= machine.max_memory
        if has_room and extractor.on_card and len(self._blocks) > 1:  # a few tasks share all the processes
            tasks = min(machine.admit(held, task_bytes + process_bytes), CARD_TASKS)
            processes = machine.admit(held + tasks * task_bytes, process_bytes)
            held += processes * process_bytes
            return Resources(replace(machine, threads=tasks), task_bytes, held, processes)
        if has_room and self._is_long_sift:
            task_bytes += process_bytes  # each task has one to itself
            return Resources(machine, task_bytes, held, processes=machine.admit(held, task_bytes))
        return Resources(machine, task_bytes + decoding_bytes, held, processes=0)

    def _pieces(self, stack: ExitStack, machine: Machine, beside: Output) -> Iterable[Piece]:
        """Call this before `_contents`: if images may be skipped, the rows are known only at the end."""
        results = stack.enter_context(closing(self._map(machine, Described.as_piece)))
        pieces = (piece for _, piece in results)
        return _staged(stack, beside, self._contents(), pieces) if self.skipping else pieces

    def _contents(self, shard: Shard | None = None) -> Contents:
        """Of the file, with the images that are still good."""
        extractor = self._extractor
        attributes = descriptors.attributes(extractor.origin, self._options)
        if shard:
            shared = {"origin": extractor.origin, "bits": self._bits, "on_error": self._reading.on_error}
            attributes |= shard.attributes(self.fingerprint(), **shared)
        self.skipped.sort(key=lambda skipped: self._order[skipped.name])  # as they are when shards merge
        bad = {name for name, _ in self.skipped}
        table = self.table.take([place for place, name in enumerate(self.table.names) if name not in bad])
        texts = table.without("counts").datasets() | skipped_datasets([self])
        return Contents(attributes, self.dims, self.dtype, table.get("counts").tolist(), texts)


def _extractor(options: ExtractOptions, machine: Machine) -> Extractor:
    if options.network is None:
        return DenseSift(options)
    if missing := [name for name in ("torch", "torchvision", "transformers") if not find_spec(name)]:
        raise FvError(f"a network needs {listing(missing)}", "Install fvcli with its `deep` extra.")
    from fvcli.extract.network import Network

    return Network(options, machine.backend)


def _cut(things: list[Thing], step: int) -> list[list[Thing]]:
    return [things[start : start + step] for start in range(0, len(things), step)]


def _readable(files: Files, chosen: list[ImageFile]) -> Iterator[Opened]:
    for name, path in chosen:
        with _left_for_later(), images.quiet_decoders():
            source = files.find(path)
            yield Opened(name, source, images.read_header(source))


def _bits_in_use(image: Opened) -> int:
    with _left_for_later():
        return images.bits_in_use(image.source)
    return 0


@contextmanager
def _left_for_later() -> Iterator[None]:
    """A broken image is reported when its turn comes to be described."""
    try:
        yield
    except FvError as error:
        if isinstance(error, MachineError):
            raise


def _describe_block(
    extractor: Extractor, prepare: BlockPreparer, then: Callable[[Described], Result], block: list[Opened]
) -> tuple[dict[str, FvError], Any]:
    """The errors of the broken images by name, and what `then` made of the others."""
    errors: dict[str, FvError] = {}
    good = []
    for image, prepared in zip(block, prepare([image.source for image in block]), strict=True):
        if isinstance(prepared, FvError):
            errors[image.name] = prepared
        elif sorted(prepared.size) != sorted(image.header.size):  # the file has no room for other rows
            errors[image.name] = FvError(
                f"{image.source.name}: its size is not what its header says", DAMAGED
            )
        else:
            good.append(prepared)
    return errors, then(extractor.finish(good)) if good else None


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
