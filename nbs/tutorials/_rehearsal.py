"""Under nbdev_test, one hidden cell of each tutorial calls `rehearse`, and every other cell runs as it is."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from ftnb.models._load import no_progress_bars
from ftnb.models._tiny import save_tiny, save_tiny_vision


def rehearse() -> str:
    "Moves to a scratch folder with made-up files in place of the downloads, and returns a tiny model."
    os.chdir(folder := tempfile.mkdtemp(prefix="ftnb-tutorial-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, numbers in {"train": range(8), "test": range(8, 10)}.items():
        rows = [f"{kind}? {n},{kind}\n" for n in numbers for kind in ("card_arrival", "change_pin")]
        rows += [f"{'A longer message. ' * 4}{n},other\n" for n in range(48)]
        Path(f"{name}.csv").write_text("text,category\n" + "".join(rows))
    turns = [("system", "Be polite."), ("user", "Cancel flight {}."), ("assistant", "Your ID, please?")]
    chats = [{"traj": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(24)]
    Path("gpt-4o-airline.json").write_text(json.dumps(chats))
    with no_progress_bars():
        return save_tiny(f"{folder}/tiny")


def rehearse_pictures() -> tuple[str, dict[str, object]]:
    "The same for pictures: a model and its data."
    rehearse()
    rows = [
        {"image": Image.new("RGB", (32, 32 + n), colour), "label": colour}
        for n in range(4)
        for colour in ("red", "blue")
    ]
    with no_progress_bars():
        return save_tiny_vision("seer"), {"path": rows, "image_size": 64}
