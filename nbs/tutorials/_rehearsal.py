"""Under nbdev_test, one hidden cell of each tutorial calls `rehearse`, and every other cell runs as it is."""

import atexit
import os
import shutil
import tempfile

from ftnb.models._load import no_progress_bars
from ftnb.models._tiny import save_tiny


def rehearse() -> str:
    "Moves to a scratch folder, so that no run is left in the project, and returns a tiny model."
    os.chdir(folder := tempfile.mkdtemp(prefix="ftnb-tutorial-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with no_progress_bars():
        return save_tiny(f"{folder}/tiny")
