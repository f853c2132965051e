"""Runs tutorials with their real models and data, and saves the results in them.

python scripts/run_tutorials.py NOTEBOOK... [--files FOLDER]

Each works in an empty folder, or in a copy of FOLDER, whose files it then doesn't have to download.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def is_transient(output: dict) -> bool:
    """Progress bars and widgets mean nothing once the kernel has gone."""
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


def run(path: Path, files: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if files:
            shutil.copytree(files, scratch, dirs_exist_ok=True)
        notebook = nbformat.read(path, 4)
        client = NotebookClient(notebook, coalesce_streams=True, store_widget_state=False, record_timing=False)
        # ftnb draws its dashboard only for a client that could answer it, as a browser can.
        client.on_notebook_start = lambda notebook: setattr(client.kc, "allow_stdin", True)
        client.execute(cwd=scratch)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if not is_transient(output)]
    nbformat.write(nbformat.reads(json.dumps(notebook).replace(f"{scratch}/", ""), 4), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--files", type=Path)
    arguments = parser.parse_args()
    for notebook in arguments.notebooks:
        run(notebook, arguments.files)
