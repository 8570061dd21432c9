"""extract: describe images, and stream their descriptors to one file."""

from __future__ import annotations

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from fvcli.digest import digest
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, listing
from fvcli.extract import file as descriptors
from fvcli.extract import images
from fvcli.extract.extractor import Extractor
from fvcli.extract.file import Contents, Piece
from fvcli.extract.finding import ImageFile, find_images
from fvcli.extract.sift import DenseSift
from fvcli.io.read.catalog import printable
from fvcli.io.read.files import Files
from fvcli.io.read.labels import label_names
from fvcli.io.read.opening import InputOptions
from fvcli.io.read.selection import select
from fvcli.io.source import MachineError, Source
from fvcli.io.write.publish import Output
from fvcli.io.write.scratch import scratch_for
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Annotations = dict[str, dict[str, str]]  # the `labels` and `groups` that were given, each by name


class Opened(NamedTuple):
    name: str
    source: Source
    header: images.Header


@dataclass
class Roster:
    """The images of this run, and what has become of them."""

    names: list[str]
    annotations: Annotations
    skipping: bool
    rows: dict[str, int] = field(default_factory=dict)  # of those that are still good
    reasons: dict[str, str] = field(default_factory=dict)  # of the others

    def reject(self, name: str, error: FvError) -> None:
        """Stop, or under --on-error skip record the image and go on."""
        if not self.skipping or isinstance(error, MachineError):  # a full disk is no fault of the image
            raise error
        log.warning("skipped %s", error.cause)
        self.rows.pop(name, None)
        self.reasons[name] = printable(error.cause)

    def contents(self, attributes: dict[str, Any], extractor: Extractor) -> Contents:
        texts = {"names": list(self.rows)}
        for key, by_name in self.annotations.items():
            texts[key] = [by_name[name] for name in self.rows]
        if self.skipping:
            texts["skipped_names"] = [name for name in self.names if name in self.reasons]
            texts["skipped_reasons"] = [self.reasons[name] for name in texts["skipped_names"]]
        return Contents(attributes, extractor.dims, extractor.dtype, list(self.rows.values()), texts)


def extract(
    job: Job,
    arguments: Sequence[str],
    reading: InputOptions,
    *,
    network: str | None = None,
    layer: int | None = None,
    size: int | None = None,
) -> None:
    """Without a `network`, the descriptors are dense SIFT."""
    with images.quiet_decoders():
        chosen, annotations = _choose(job.files, arguments, reading)
        job.start()  # a bad output is refused before a network is fetched
        extractor = _extractor(job, network, layer, size)
        attributes = descriptors.attributes(extractor.origin, extractor.options)
        # The blocks never depend on the shards, because a network's last digits can depend on its batch.
        step = extractor.block_images
        blocks = [chosen[start : start + step] for start in range(0, len(chosen), step)]
        if job.shard:
            blocks = blocks[plan.share(job.shard, [len(block) for block in blocks])]
            inputs = _fingerprint(chosen, annotations)
            attributes |= job.shard.attributes(inputs, origin=extractor.origin, on_error=reading.on_error)
        names = [image.name for block in blocks for image in block]
        roster = Roster(names, annotations, skipping=reading.on_error == "skip")
        opened = _open(job.files, blocks, extractor, roster)
        output = job.start()  # again, now that the job knows all its inputs
        with ExitStack() as stack:
            pieces: Iterable[Piece] = stack.enter_context(
                closing(_describe(opened, extractor, job.machine, roster))
            )
            if roster.skipping:  # the file's layout needs the number of rows, which is known only at the end
                pieces = _staged(stack, output, roster.contents(attributes, extractor), pieces)
            if not roster.rows and not job.shard:
                raise FvError("every image was skipped", "Nothing was written.")
            descriptors.write(output, roster.contents(attributes, extractor), pieces)
    skipped = f"; {len(roster.reasons)} skipped" if roster.skipping else ""
    rows = sum(roster.rows.values())
    log.info("%d descriptors of length %d from %d images%s", rows, extractor.dims, len(roster.rows), skipped)


def _choose(
    files: Files, arguments: Sequence[str], reading: InputOptions
) -> tuple[list[ImageFile], Annotations]:
    """The selected images, and their annotations."""
    found = find_images(files, arguments)
    names = [image.name for image in found]
    places = select(files, names, reading.select)
    labelled = label_names(files, reading, names, places, sorted_by_name=True)
    chosen = [names[place] for place in places]
    annotations = {
        key: dict(zip(chosen, texts, strict=True)) for key, texts in labelled._asdict().items() if texts
    }
    return [found[place] for place in places], annotations


def _fingerprint(chosen: list[ImageFile], annotations: Annotations) -> str:
    """Of what all the shards of a job must be given. It does not depend on where the files lie."""
    sizes = [(name, os.path.isfile(path) and os.path.getsize(path)) for name, path in chosen]
    return digest(sizes, annotations)


def _extractor(job: Job, network: str | None, layer: int | None, size: int | None) -> Extractor:
    device = job.machine.backend.device
    if network is None:
        if layer or device != "cpu":
            option = "--layer" if layer else "--backend cuda"
            raise UsageError(f"{option} is for a network", "Add --network, or leave it out for dense SIFT.")
        return DenseSift(size)
    if not (find_spec("torch") and find_spec("transformers")):
        raise FvError("--network needs PyTorch and transformers", "Install fvcli with its `deep` extra.")
    from fvcli.extract.network import Network

    return Network(network, layer=layer, size=size, device=device)


def _open(
    files: Files, blocks: list[list[ImageFile]], extractor: Extractor, roster: Roster
) -> list[list[Opened]]:
    """Read every header, so that most bad files come to light before the long work."""
    opened: list[list[Opened]] = []
    with progress("open", len(roster.names), "images") as advance:
        for block in blocks:
            opened.append([])
            for name, path in block:
                try:
                    source = files.find(path)
                    header = images.read_header(source)
                except FvError as error:
                    roster.reject(name, error)
                else:
                    opened[-1].append(Opened(name, source, header))
                    roster.rows[name] = extractor.rows(header.size)
                advance(1)
    if empty := [name for name, rows in roster.rows.items() if not rows]:
        log.warning("too small for any descriptor, and so empty (%d in all): %s", len(empty), listing(empty))
    if stacks := [image.name for block in opened for image in block if image.header.has_more_frames]:
        log.warning("only the first frame is described (%d in all): %s", len(stacks), listing(stacks))
    return opened


def _describe(
    blocks: list[list[Opened]], extractor: Extractor, machine: Machine, roster: Roster
) -> Generator[Piece, None, None]:
    """A piece for each image that can be read."""
    headers = {image.header for block in blocks for image in block}
    needs = (header.decoding_bytes + extractor.task_bytes(header.size) for header in headers)
    with (
        machine.executor(max(needs, default=1), held=extractor.held_bytes) as executor,
        progress("extract", len(roster.rows), "images") as advance,
    ):
        for results in executor.map(partial(_describe_block, extractor), blocks):
            for name, result in results.items():
                if isinstance(result, FvError):
                    roster.reject(name, result)
                else:
                    yield result
                advance(1)


def _describe_block(extractor: Extractor, block: list[Opened]) -> dict[str, Piece | FvError]:
    results: dict[str, Piece | FvError] = {}
    sizes = {}
    pixels = []
    for image in block:
        try:
            upright = images.decode(image.source)
            if sorted(upright.size) != sorted(image.header.size):  # the file has no room for other rows
                raise FvError(f"{image.source.name}: it changed while it was being read", "Run it again.")
        except FvError as error:
            results[image.name] = error
        else:
            sizes[image.name] = upright.size
            pixels.append(extractor.prepare(upright))
            del upright  # or it would still be there beside the next one
    for (name, size), features in zip(
        sizes.items(), extractor.describe(pixels) if pixels else [], strict=True
    ):
        if np.isfinite(features.descriptors).all():
            results[name] = {
                "descriptors": features.descriptors,
                "keypoints": features.centres * size,
                "image_size": np.array([size]),
            }
        else:
            results[name] = FvError(f"{name}: the network gives NaN or infinity", "Check its weights.")
    return results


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
