"""Write a synthetic survival study, laid out as PANTHER's: `python sample_data/slides/survival.py FOLDER`.

Every number in it is drawn at random. A patch belongs to one of six "tissues", each a Gaussian. A patient
has one or two slides and a mix of the tissues, and the share of the first tissue sets the hazard.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

CASES, TRAINING_CASES = 150, 100
TISSUES, PATCHES, DIMS = 6, 60, 16

study = Path(sys.argv[1])
(study / "feats_h5").mkdir(parents=True)
(study / "splits" / "k=0").mkdir(parents=True)
random = np.random.default_rng(0)
centres = random.normal(size=(TISSUES, DIMS))
lines: dict[str, list[str]] = {"train": [], "test": []}
for case in range(CASES):
    shares = random.dirichlet(np.ones(TISSUES))
    death = 2000 * random.exponential() * np.exp(-8 * shares[0])
    last_seen = random.uniform(100, 3000)
    for number in range(1, random.integers(2, 4)):
        slide = f"case-{case:03}-DX{number}"
        with h5py.File(study / "feats_h5" / f"{slide}.h5", "w") as file:
            tissues = random.choice(TISSUES, PATCHES, p=shares)
            file["features"] = random.normal(centres[tissues]).astype(np.float32)
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(PATCHES), 10))
        line = f"case-{case:03},{slide},{np.ceil(min(death, last_seen))},{float(last_seen < death)}"
        lines["train" if case < TRAINING_CASES else "test"].append(line)
for side, own in lines.items():
    header = "case_id,slide_id,dss_survival_days,dss_censorship"
    (study / "splits" / "k=0" / f"{side}.csv").write_text("\n".join([header, *own]) + "\n")
