"""In a new process: open each saved model in a folder, give it the later gradients, and save."""

import sys
from pathlib import Path

import numpy as np
from helpers.checkpointing import CASES, continued

folder = Path(sys.argv[1])
for case in (case for case in CASES if (folder / f"{case}.keras").exists()):
    for route in sys.argv[2:]:
        np.savez(folder / f"{case}-{route}.npz", *continued(folder, case, route))
