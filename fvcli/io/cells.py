"""What the cells of a study's columns mean: labels, missing values, events and patients."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from fvcli.errors import FvError
from fvcli.io import text

# As R, pandas, SQL, spreadsheets and the Cancer Genome Atlas write it. "none", "Na" and "-" may be classes.
MISSING = re.compile(
    r"|NA|None|<NA>|\?|'?--|(?i:n/a|nan|null|#n/a|#(div/0|value|ref|num|null)!|#name\?"
    r"|\[(not [a-z]+|unknown|discrepancy)\])"
)
# Without case and punctuation. A patient may have several cases, so those come last.
PATIENT_HEADERS = (
    *("patientid", "subjectid", "participantid", "donorid"),
    *("patient", "subject", "participant", "donor"),
    "caseid",
)
SIDES = ("train", "training", "val", "valid", "validation", "test", "testing")
TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def cleaned(role: str, cells: Iterable[str], exact_labels: bool = False) -> list[str]:
    """A column in the form of the item table, where "" is missing. `censored` comes out as `events`."""
    cells = list(cells)
    meanings = {cell: _meaning(role, cell, exact_labels) for cell in dict.fromkeys(cells)}
    return [meanings[cell] for cell in cells]


def _meaning(role: str, cell: str, exact_labels: bool) -> str:
    cell = text.label(cell)
    if MISSING.fullmatch(cell) and not (role == "labels" and exact_labels):
        return ""
    if role not in ("events", "censored"):
        return cell
    if (true := truth(cell)) is None:
        option = "--event-column" if role == "events" else "--censored-column"
        raise FvError(f"the column of {option} holds {cell!r}", "Write 1 or 0, or leave the cell empty.")
    return "1" if true == (role == "events") else "0"


def truth(cell: str) -> bool | None:
    """None if it says neither yes nor no."""
    return TRUTH.get(f"{float(cell):g}" if text.is_number(cell) else cell.casefold())


def loosely(label: str) -> str:
    """Without what is more likely a slip than a difference: case, width, and a final full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def column_of(role: str) -> str:
    """The item table's column for what an option names."""
    return "events" if role == "censored" else role


@lru_cache(maxsize=1024)
def bare(title: str) -> str:
    """PatientID, patient-id and Patient ID are all patientid."""
    return re.sub(r"[\W_]", "", title.casefold())


def patient_columns(titles: Iterable[str]) -> list[int]:
    """The places of the titles that say that they name patients, the surest first."""
    words = list(map(bare, titles))
    return [words.index(word) for word in PATIENT_HEADERS if word in words]


def is_flag(title: str, cells: Iterable[str]) -> bool:
    """Whether a column such as `patient` names nobody, and only says yes or no."""
    return not bare(title).endswith("id") and all(truth(cell) is not None for cell in set(cells) - {""})
