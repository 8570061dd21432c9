from fvcli.cli.command import COUNT, Given, Group, argument, command, option
from fvcli.cli.options.input import INPUT, NAMING, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group

DESCRIPTORS = Group(
    "Descriptors",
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
            "For SIFT, the limit on the longer side; for a network, the side of the square that the image "
            "is resized to.  [default: 640, or the network's own]",
            metavar="PIXELS",
            type=COUNT,
        ),
    ],
    "describing",
)


@command(
    argument("images", "IMAGES..."),
    DESCRIPTORS,
    INPUT.only(*NAMING, "on_error"),
    output_group("descriptors", extra=(SHARD,)),
    MACHINE.only("threads", "memory", "backend"),
)
def extract(
    images: tuple[str, ...], describing: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Describe images with dense SIFT, or with a network's local features.

    IMAGES are files, folders or @LIST. An item is named by its path under the folder.

    Example:
      fvcli extract photos --network facebook/dinov2-small --layer 9 -o photos.h5
    """
    from fvcli.extract.run import extract

    with job_for("descriptors", writing, running, images) as job:
        extract(job, images, input_options(reading), **describing)
