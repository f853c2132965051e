"""Each way in which the hub says no, from a stand-in on loopback, and files that are no model."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants

import ftnb
from ftnb import InputError
from ftnb._hub import require_weights
from ftnb.models._tiny import save_tiny, tiny_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = self.server.answer
        body = {"error": "No"}
        if self.server.files and "/tree/" in self.path:
            status, body = 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", len(content := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
        monkeypatch.setenv("HF_TOKEN", "a-stand-in-token")
        yield server
        server.shutdown()


def complaint(function, *arguments, **settings):
    with pytest.raises(InputError) as refusal:
        function(*arguments, **settings)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("status", "code", "token", "cause"),
    [
        (401, "RepoNotFound", True, "rejects your token"),
        (401, "", True, "rejects your token"),
        (401, "GatedRepo", True, "rejects your token"),
        (401, "RepoNotFound", False, "doesn't offer it"),
        (404, "RepoNotFound", True, "doesn't offer it"),
        (401, "GatedRepo", False, "is gated. Accept"),
        (403, "GatedRepo", True, "is gated. Accept"),
        (403, "", True, "lacks permission to read owner/name"),
        (429, "", True, "rate limit"),
        (503, "", True, "server error (503"),
    ],
)
def test_a_download_names_the_cause(hub, tiny, sums, monkeypatch, status, code, token, cause):
    hub.answer = status, code
    if not token:
        monkeypatch.delenv("HF_TOKEN")
    assert cause in complaint(ftnb.train, model="owner/name", data=sums)
    assert cause in complaint(ftnb.check, model={"name": tiny, "tokenizer": "owner/name"}, data=sums)
    of_data = complaint(ftnb.check, model=tiny, data="owner/name")
    assert cause in of_data and ("co/datasets/owner/name" in of_data) == ("Accept" in cause)
    found = {finding.topic: finding for finding in ftnb.doctor(model="owner/name").findings}
    assert cause in found["Hub"].text and found["Hub"].status == "fault" and "proxy" not in found["Hub"].fix
    assert (found["Token"].status == "ok") == (token and status != 401)


def test_a_doctor_with_no_model_to_fetch_names_the_cause_too(hub):
    hub.answer = 429, ""
    (found,) = [finding for finding in ftnb.doctor().findings if finding.topic == "Hub"]
    assert found.status == "warning" and "rate limit" in found.text


def test_a_push_names_the_cause_before_any_export(tiny, sums, request):
    run = ftnb.train(model=tiny, data=sums, train={"steps": 1}, run={"output": "run", "report_time": 0})
    hub = request.getfixturevalue("hub")
    causes = {401: "rejects your token", 403: "permission to write to me/run", 429: "rate limit", 500: "server error"}
    for status, cause in causes.items():
        hub.answer = status, ""
        assert cause in complaint(run.push, "me/run", "merged")
    assert not Path("run/merged").exists()


def test_a_gguf_is_named(hub, sums):
    hub.answer, hub.files = (404, "EntryNotFound"), ["README.md", "model-Q4_K_M.gguf"]
    assert "only as GGUF" in complaint(ftnb.train, model="owner/name", data=sums)
    Path("quants/Q4").mkdir(parents=True)
    Path("quants/Q4/model.gguf").write_bytes(b"GGUF")
    for name in ("owner/name", "quants", "quants/Q4", "quants/Q4/model.gguf"):
        assert ["GGUF" in each.text for each in ftnb.doctor(model=name).findings if each.status == "fault"] == [True]
    hub.files = ["README.md"]
    assert "has no config.json" in " ".join(finding.text for finding in ftnb.doctor(model="owner/name").findings)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "tokenizer.model"])
def test_a_git_lfs_pointer_is_named(file, sums):
    folder = Path(save_tiny("clone"))
    (folder / ("tokenizer.json" if "tokenizer" in file else "model.safetensors")).unlink()
    (folder / file).write_text(POINTER)
    said = complaint(ftnb.train, model="clone", data=sums)
    assert said.startswith(file) and "Git LFS pointer" in said


def test_only_the_weights_that_would_be_loaded_count():
    tiny_model().save_pretrained("clone", max_shard_size="100KB")
    for unused in ("pytorch_model.bin", "consolidated.safetensors", "model.gguf"):
        Path("clone", unused).write_text(POINTER)
    require_weights("clone")
    require_weights("owner/name")
    max(Path("clone").glob("model-*.safetensors")).write_text(POINTER)
    assert "Git LFS pointer" in complaint(require_weights, "clone")


def test_a_package_that_a_model_needs_is_named(tiny, monkeypatch):
    def missing(*_, **__):
        raise ImportError(
            "TimmWrapperModel requires timm. You can install it with pip:\n`pip install timm`. Please note"
        )

    monkeypatch.setattr("transformers.LlamaForCausalLM.__init__", missing)
    with pytest.raises(ftnb.InputError, match=r"Install it with: pip install timm$"):
        ftnb.plan(model=tiny)
