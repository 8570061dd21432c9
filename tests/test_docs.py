"""The manual: its commands run, and print what it says that they print."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of commands, and perhaps straight after it a block of what they print.
EXAMPLE = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PROGRAM = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")
FINGERPRINT = re.compile(r"(?<![.\w])[0-9a-f]{16}\b")  # but not a number's 16 decimals
END = "-- end of a block --"


def same_line(shown, printed):
    """Processors differ in the last digits of a fit, so a number may move by 5% or by its rounding."""
    ours, theirs = (NUMBER.split(FINGERPRINT.sub("", line)) for line in (shown, printed))
    if [text.split() for text in ours[::2]] != [text.split() for text in theirs[::2]]:
        return False
    for expected, found in zip(ours[1::2], theirs[1::2], strict=True):
        decimals = len(expected.partition(".")[2])
        if float(found) != pytest.approx(
            float(expected), rel=0.05, abs=1.1 * 10**-decimals if decimals else 0
        ):
            return False
    return True


def same_text(shown, printed):
    """Of two lists of lines. A line `...` stands for any number of them."""
    if not shown:
        return not printed
    if shown[0].strip() == "...":
        return any(same_text(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    return bool(printed) and same_line(shown[0], printed[0]) and same_text(shown[1:], printed[1:])


def test_the_comparison_notices_a_stale_page():
    printed = ["fvcli: 36 images", "default  97.8", "mean  95.6"]
    assert same_text(["...", "default 97.7", "..."], printed)
    assert not same_text(["...", "default 87.8", "..."], printed)
    assert not same_text(["...", "improved 97.8", "..."], printed)
    assert not same_text(["fvcli: 36 images", "default 97.8"], printed)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python)\n", page.read_text())],
    ids=lambda page: page.name,
)
def test_the_commands_run_and_print_what_is_shown(page):
    """Blocks marked sh or python run in order; those marked bash need a cluster, an installation or data."""
    os.symlink(ROOT / "sample_data", "sample_data")
    examples = EXAMPLE.findall(page.read_text())
    script = "".join(f"{commands}echo '{END}'\n" for commands, _ in examples)
    outputs = shell(f"set -e\nexec 2>&1\n{script}").stdout.split(f"{END}\n")
    for (commands, shown), printed in zip(examples, outputs[:-1], strict=True):
        if shown:
            lines = [
                line for line in printed.splitlines() if not line.endswith(" s left")
            ]  # a slow machine's
            assert same_text(shown.splitlines(), lines), f"{commands}printed:\n{printed}"
    if programs := PROGRAM.findall(page.read_text()):
        subprocess.run([sys.executable, "-c", "".join(programs)], check=True)


def test_the_reference_is_current():
    printed = shell(f"python {ROOT}/docs/reference.py").stdout
    assert printed.split() == (ROOT / "docs" / "commands.md").read_text().split(), "run make docs"


def test_links_and_options_exist():
    reference = (ROOT / "docs" / "commands.md").read_text()
    for page in PAGES:
        for target in re.findall(r"\]\((?!https://)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for option in re.findall(r"`(--(?!mem-per-cpu)[a-z-]+)", page.read_text()):
            assert option in reference, f"{page.name}: {option}"
