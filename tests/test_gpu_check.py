"""The page of `make gpu-check`. Its parts are tested where they live."""

import getpass
import runpy
from pathlib import Path

check = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/gpu_check.py"))


def test_a_failure_is_on_the_page_without_private_details(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
    script = f"import os; print('ran as {getpass.getuser()}'); open('{tmp_path}/gone/' + os.environ['HF_TOKEN'])"
    found = [check["run"]("Broken", "-c", script), check["run"]("Whole", "-c", "print('1/2 of 0.5 GiB/s')")]
    page = check["page"](found, ["Tesla T4"])
    assert "| Broken | FAILED |" in page and "| Whole | passed |" in page
    assert "FileNotFoundError" in page and "1/2 of 0.5 GiB/s" in page
    assert not [text for text in (tmp_path.name, "not-a-real-token", f"as {getpass.getuser()}") if text in page]


def test_a_part_that_hangs_keeps_what_it_said(monkeypatch):
    monkeypatch.setitem(check["run"].__globals__, "PATIENCE", 3)
    part = check["run"]("Hung", "-uc", "import time; print('so far'); time.sleep(600)")
    assert (part.status, part.output) == ("FAILED", "so far\n\nStopped after 3 seconds.")
