"""The accuracy page's tables, as Markdown: python accuracy.py DATA WORK [sets|places|steps]...

DATA holds scene15/ and kth_tips/ as folders of class folders, spoken_digits/, and corridor/ and
gardens_point/, each with its two folders and truth.txt.
WORK keeps the descriptors, so a second run does not extract them again.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from timing import row, table

MFCC = Path(__file__).parents[1] / "examples" / "speech" / "mfcc.py"
DINO = "--network facebook/dinov2-small --size 224"
RESNET = "--network microsoft/resnet-50 --size 224"
EXTRACTORS = {
    "DINOv2, last layer": DINO,
    "DINOv2, layer 6": f"{DINO} --layer 6",
    "ResNet-50, last stage": RESNET,
    "ResNet-50, stage 2": f"{RESNET} --layer 2",
    "SIFT": "",
}
PLACES = {"corridor": ("ref", "query"), "gardens_point": ("day_right", "night_right")}
IMPROVED = "--preset improved"
BASE = "--sample 100000"
STEPS = [
    "",
    "--preset score --pool mean",
    "--preset plain",
    "--power 1",
    "--preset vlad",
    "--pyramid 1x1,3x1",
    "--positions",
    "-k 16",
    "-k 256",
    "--floor 0.1",
    "--max-iter 0",
]


def fvcli(*words: str | Path) -> str:
    """Texts are split as a shell would, and paths are taken whole."""
    arguments = [part for word in words for part in (shlex.split(word) if isinstance(word, str) else [word])]
    return subprocess.run(["fvcli", *arguments, "-q"], check=True, stdout=subprocess.PIPE, text=True).stdout


def descriptors(images: Path, work: Path, options: str) -> Path:
    path = work / f"{images.name}{''.join(filter(str.isalnum, options))}.h5"
    if not path.exists():
        fvcli("extract", images, options, "-o", path)
    return path


def evaluate(path: Path, options: str, tries: list[str]) -> list[dict]:
    tried = shlex.join(word for text in tries for word in ("--try", text))
    return json.loads(fvcli("evaluate", path, options, tried, "--json"))["results"]


def percent(result: dict) -> str:
    return f"{100 * result['accuracy']:.1f} ± {100 * result['standard_errors']['accuracy']:.1f}"


def sets(data: Path, work: Path) -> None:
    table("Data", "Descriptors", "Training items a class", "Default", "Mean pooling", f"`{IMPROVED}`")
    for name in ("kth_tips", "scene15"):
        for title, options in EXTRACTORS.items():
            path = descriptors(data / name, work, options)
            for shots, repeats in ((5, 5), (20, 3)):
                results = evaluate(path, f"--folder-labels --shots {shots} --repeats {repeats}", [IMPROVED])
                row(name, title, shots, *map(percent, results))
    speech = work / "mfcc.h5"
    subprocess.run([sys.executable, MFCC, data / "spoken_digits", speech], check=True)
    for shots in (5, 20):
        row("spoken digits", "MFCC", shots, *map(percent, evaluate(speech, f"--shots {shots}", [IMPROVED])))


def places(data: Path, work: Path) -> None:
    table("Places", "DINOv2 layer", "Default", "Mean pooling", f"`{IMPROVED}`", "`--preset vlad`")
    for name, (references, queries) in PLACES.items():
        truth = shlex.quote(str(data / name / "truth.txt"))
        for layer, options in (("last", DINO), ("9", f"{DINO} --layer 9")):
            path = descriptors(data / name, work, options)
            results = evaluate(path, f"--truth {truth} --train '{references}/*' --test '{queries}/*'", [])
            row(name, layer, *(f"{100 * r['recall']['1']:.1f} ({100 * r['map']:.1f})" for r in results))


def steps(data: Path, work: Path) -> None:
    table("Options", "Accuracy")
    tries = ["--no-root --pca 0", *(f"{BASE} {step}".strip() for step in STEPS)]
    path = descriptors(data / "scene15", work, "")
    for result in evaluate(path, "--folder-labels --shots 30 --repeats 3", tries):
        recipe = result["recipe"]
        row(f"`{recipe}`" if recipe in tries else recipe, percent(result))


if __name__ == "__main__":
    data_folder, work_folder, *chosen = sys.argv[1:]
    Path(work_folder).mkdir(parents=True, exist_ok=True)
    for part in (sets, places, steps):
        if part.__name__ in chosen or not chosen:
            part(Path(data_folder), Path(work_folder))
