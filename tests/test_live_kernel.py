"""What Kaggle's and Colab's kernels bring with them: libraries that are loaded already, and secrets."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ftnb._stale import stale_libraries


def library(folder, name, version, requires=()):
    """Installs a library that has nothing but its version."""
    info = Path(folder, f"{name}-{version}.dist-info")
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in requires)]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "RECORD").write_text(f"{info.name}/METADATA,,")
    Path(folder, f"{name}.py").write_text(f"__version__ = {version!r}")


def upgraded_while_loaded(name, version, then):
    library("old", name, version)
    program = f"import sys; sys.path.insert(0, 'old'); import {name}; del sys.path[0]; import ftnb; {then}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)


@pytest.mark.extended
def test_a_table_in_a_legacy_encoding_is_read_though_an_old_chardet_is_loaded(tiny):
    rows = (f"Où est la crème brûlée numéro {n} ?,Elle est déjà là-bas à côté du café {n}\n" for n in range(20))
    Path("rows.csv").write_text("question,answer\n" + "".join(rows), "cp1252")
    ended = upgraded_while_loaded("chardet", "5.2.0", f"print(ftnb.check(model={str(tiny)!r}, data='rows.csv'))")
    assert ended.returncode == 0 and "crème brûlée" in ended.stdout, ended.stderr


@pytest.mark.parametrize(("name", "version"), [("transformers", "4.57.1"), ("pydantic", "2.11.0"), ("yaml", "5.4")])
def test_any_other_old_library_asks_for_a_restart(name, version):
    ended = upgraded_while_loaded(name, version, "ftnb.InputError; print('caught'); ftnb.train")
    assert "caught" in ended.stdout and f"{name} {version} (now" in ended.stderr and "Restart" in ended.stderr


def test_so_does_a_library_that_only_ftnbs_libraries_need(monkeypatch):
    library("new", "chardet", "99", requires=["helper>=2"])
    library("new", "helper", "2.0")
    monkeypatch.syspath_prepend(Path("new").absolute())
    monkeypatch.setitem(sys.modules, "helper", SimpleNamespace(__version__="1.0"))
    assert list(stale_libraries()) == ["helper"]


def test_every_library_is_current_once_ftnb_has_trained(tuned):
    assert stale_libraries() == {}


@pytest.mark.parametrize(
    "use",
    [
        lambda run: run.chat("Hello", max_new_tokens=1),
        lambda run: run.predict([{"prompt": "Hello"}], max_new_tokens=1),
        lambda run: run.evaluate(limit=0),
        lambda run: run.export(out="merged", check=False),
    ],
    ids=["chat", "predict", "evaluate", "export"],
)
def test_an_opened_run_gets_kaggles_token_before_it_loads_its_base(tuned, monkeypatch, use):
    from transformers import AutoConfig

    from ftnb.inference._saved import forget_models

    environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    monkeypatch.setattr(os, "environ", environment | {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"})
    client = SimpleNamespace(get_secret={"HF_TOKEN": "from-kaggle"}.get)
    monkeypatch.setitem(sys.modules, "kaggle_secrets", SimpleNamespace(UserSecretsClient=lambda: client))
    tokens = []
    load = AutoConfig.from_pretrained

    def noting_the_token(*arguments, **options):
        tokens.append(os.environ.get("HF_TOKEN"))
        return load(*arguments, **options)

    monkeypatch.setattr(AutoConfig, "from_pretrained", noting_the_token)
    forget_models()
    use(tuned)
    assert set(tokens) == {"from-kaggle"}
