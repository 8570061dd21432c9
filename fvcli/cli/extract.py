from fvcli.cli.command import COUNT, Given, Group, argument, choice, command, option
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.errors import UsageError
from fvcli.options import PRECISIONS

IMAGES = Group(
    "Images",
    [
        option(
            "--network",
            "A vision model that transformers loads.  [default: dense SIFT]",
            metavar="NAME|FOLDER",
        ),
        option(
            "--layer",
            "The output of block or stage L, from 1.  [default: the final output]",
            metavar="L",
            type=COUNT,
        ),
        option(
            "--size",
            "What a network's images are resized to, or what SIFT's are shrunk to fit.  "
            "[default: the network's own, or 640]",
            metavar="SIDE|HxW",
        ),
        option(
            "--bits",
            "For a network, the bits in use in 16-bit images, such as 12.  [default: from the brightest]",
            metavar="N",
            type=COUNT,
        ),
    ],
    "describing",
)
# For a command whose file records all of these. Its network may have moved since.
STORED_IMAGES = IMAGES._replace(
    options=[
        option("--network", "Where the file's network is now.", metavar="NAME|FOLDER"),
        *IMAGES.only("size", "bits").options,
    ],
    brief=True,
)
PRECISION = option(
    "--precision", "On a GPU, auto is mixed float16, and double is float32.", type=choice(*PRECISIONS)
)


@command(
    argument("images", "IMAGES..."),
    IMAGES,
    LABELS,
    ROWS.only("on_error"),
    output_group("descriptors", extra=(SHARD,)),
    MACHINE._replace(options=[*MACHINE.only("threads", "memory", "backend").options, PRECISION]),
)
def extract(
    images: tuple[str, ...], describing: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Describe images with dense SIFT, or with a network's local features.

    IMAGES are files, folders or @LIST. An item is named by its path under the folder.

    Example:
      fvcli extract photos --network facebook/dinov2-small --layer 9 -o photos.h5
    """
    from fvcli.extract.extraction import Extraction
    from fvcli.extract.options import ExtractOptions

    options = ExtractOptions(**describing)
    with job_for("descriptors", writing, running, images) as job:
        if options.network is None and running.get("backend") == "cuda":
            raise UsageError(
                "--backend cuda is for a network", "Add --network, or leave it out for dense SIFT."
            )
        job.start()  # a bad output is refused before a network is fetched
        extraction = Extraction(job.files, images, options, input_options(reading), job.machine, job.shard)
        extraction.write(job)
