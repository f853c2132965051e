"""Under nbdev_test, one hidden cell of each tutorial calls `rehearse`, and every other cell runs as it is."""

import atexit
import os
import shutil
import tempfile

from PIL import Image

from ftnb.models._load import no_progress_bars
from ftnb.models._tiny import save_tiny, save_tiny_vision


def rehearse() -> str:
    "Moves to a scratch folder, so that no run is left in the project, and returns a tiny model."
    os.chdir(folder := tempfile.mkdtemp(prefix="ftnb-tutorial-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with no_progress_bars():
        return save_tiny(f"{folder}/tiny")


def rehearse_pictures() -> tuple[str, dict[str, object], str]:
    "The same for pictures: a model, its data, and a new picture."
    rehearse()
    Image.new("RGB", (32, 32), "red").save("new.png")
    rows = [
        {"image": Image.new("RGB", (32, 32 + n), colour), "label": colour}
        for n in range(4)
        for colour in ("red", "blue")
    ]
    with no_progress_bars():
        return save_tiny_vision("seer"), {"path": rows, "image_size": 64}, "new.png"
