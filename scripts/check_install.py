"""Installs ftnb as a user would, into a new environment outside the checkout, and runs it there.

It builds the sdist and, from that, the wheel. Then it installs the wheel, and the last commit by its git URL.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

with tempfile.TemporaryDirectory() as place:

    def run(*command: object) -> None:
        print("$", *command, flush=True)
        subprocess.run([str(part) for part in command], cwd=place, check=True)

    dist, scripts = Path(place, "dist"), Path(place, "venv", "bin")
    run(sys.executable, "-m", "build", "--quiet", "--outdir", dist, ROOT)
    run(sys.executable, "-m", "twine", "check", "--strict", *dist.iterdir())
    venv.create(scripts.parent, with_pip=True)
    for source in (*dist.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        run(scripts / "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
        assert not list(scripts.glob("nbdev*")), "users must not need nbdev"
        run(scripts / "ftnb", "init", "kaggle-qlora")
        Path(place, "kaggle-qlora.yaml").unlink()
        run(scripts / "ftnb", "demo")  # the second time, it finds its run finished and only scores it
        run(scripts / "pip", "uninstall", "--quiet", "--yes", "ftnb")
