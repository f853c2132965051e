import json
import os
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import huggingface_hub
import pytest

import ftnb
from ftnb.diagnosis import _selftest
from ftnb.hardware._faults import Software, diagnose
from ftnb.hardware._machine import Hardware
from ftnb.hardware._named import named_machine
from ftnb.hardware._platform import prepare_environment
from ftnb.kernels import _lora

CU130 = Software(cuda="13.0", kernels=("sm_75", "sm_80", "sm_90"), driver=True)
CU126 = Software(cuda="12.6", kernels=("sm_50", "sm_60", "sm_75", "sm_80", "sm_90"), driver=True)
FLASH = Software(cuda="13.0", kernels=CU130.kernels, flash=True)


@pytest.mark.parametrize(
    ("hardware", "software", "settings", "topic", "status", "words"),
    [
        (Hardware(platform="kaggle"), CU130, {}, "GPU", "warning", "Accelerator"),
        (Hardware(platform="colab"), CU130, {}, "GPU", "warning", "Change runtime type"),
        (Hardware(), Software(driver=True), {}, "GPU", "warning", "pip install"),
        (Hardware(), Software(hidden=True), {}, "GPU", "note", "unset CUDA_VISIBLE_DEVICES"),
        (named_machine("p100"), CU130, {}, "GPU", "fault", "whl/cu126"),
        (named_machine("p100"), replace(CU130, companions=("torchvision",)), {}, "GPU", "fault", '15" torchvision --'),
        (named_machine("p100"), CU126, {}, "GPU", "ok", "1 × P100"),
        (named_machine("p100"), CU126, {"model.quant": "8bit"}, "int8", "fault", "model.quant=4bit"),
        (named_machine("2xt4"), CU130, {}, "Precision", "note", "emulated"),
        (named_machine("t4"), FLASH, {}, "Attention", "note", "pip uninstall flash-attn"),
        (named_machine("a100"), CU130, {}, "Attention", "ok", "needs no flash-attn"),
        (Hardware(platform="colab"), CU130, {}, "Output", "warning", "drive.mount"),
        (Hardware(platform="colab"), CU130, {"run.output": "/content/drive/MyDrive/a"}, "Output", "fault", "mount"),
        (Hardware(platform="kaggle"), CU130, {"run.output": "/kaggle/working2"}, "Output", "warning", "is lost"),
        (Hardware(platform="kaggle"), CU130, {}, "Output", "ok", "/kaggle/working/runs"),
        (Hardware(platform="kaggle"), CU130, {"run.output": "/tmp/run"}, "Output", "warning", "/kaggle/working"),
    ],
)
def test_each_fault_is_named_with_its_cure(hardware, software, settings, topic, status, words):
    (finding,) = [each for each in diagnose(ftnb.Config(**settings), hardware, software) if each.topic == topic]
    assert finding.status == status and words in str(finding)


@pytest.mark.parametrize("variable", ["KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"])
def test_secrets_and_the_allocator_are_set_without_being_told(variable):
    get = {"HF_TOKEN": "from-the-store\n"}.__getitem__
    stores = {
        "kaggle_secrets": SimpleNamespace(UserSecretsClient=lambda: SimpleNamespace(get_secret=get)),
        "google.colab": SimpleNamespace(userdata=SimpleNamespace(get=get)),
    }
    with patch.dict(sys.modules, stores), patch.dict(os.environ, {variable: "Batch"}, clear=True):
        prepare_environment()
        assert (os.environ["HF_TOKEN"], os.environ["PYTORCH_ALLOC_CONF"]) == (
            "from-the-store",
            "expandable_segments:True",
        )
        assert "WANDB_API_KEY" not in os.environ
        os.environ["HF_TOKEN"] = "mine"
        prepare_environment()
        assert os.environ["HF_TOKEN"] == "mine"


class Gatekeeper(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "/gated/" in self.path
        self.send_response(403 if gated else 200)
        self.send_header(*(("X-Error-Code", "GatedRepo") if gated else ("ETag", '"1"')))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Gatekeeper) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", lambda name, file: f"http://127.0.0.1:{server.server_port}/{name}/{file}"
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_this_test")
        yield
        server.shutdown()


def about_the_hub(diagnosis):
    return next(finding for finding in diagnosis.findings if finding.topic == "Hub")


def test_a_gated_model_is_a_fault_and_the_token_is_never_shown(hub):
    assert about_the_hub(ftnb.doctor(model="open/model")).status == "ok"
    gated = ftnb.doctor(model="gated/model")
    assert not gated.ok and "is gated" in about_the_hub(gated).text and about_the_hub(gated).fix == "Run: hf auth login"
    assert "made_up" not in repr(gated) + json.dumps(gated.to_dict())


def test_being_offline_is_a_fault_only_for_a_model_to_download(cli, tiny, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert about_the_hub(ftnb.doctor(model=tiny)).status == "warning"
    done = cli("doctor", "model=never/fetched", "--json", HF_HUB_OFFLINE="1")
    (fault,) = [finding for finding in json.loads(done.stdout)["findings"] if finding["status"] == "fault"]
    assert (done.returncode, fault["fix"]) == (2, "Run: unset HF_HUB_OFFLINE")


@pytest.mark.extended
def test_verify_compares_two_ranks_with_one(tmp_path, forked_children):
    # The notebook on verifying runs every check that needs no second process.
    check = dict(_selftest._checks(Hardware(), tmp_path, ranks=True))["Two ranks, fsdp"]
    finding = _selftest._finding("", check)
    assert finding.status == "ok", finding
    (start,) = ftnb.Run(tmp_path / "fsdp").metrics("start")
    assert (start["devices"], start["strategy"]) == (2, "fsdp")


def test_verify_catches_a_kernel_that_is_slightly_wrong(tmp_path, monkeypatch):
    right = _lora.dense_weight
    monkeypatch.setattr(_lora, "dense_weight", lambda *arguments: right(*arguments) * 1.001)
    check = dict(_selftest._checks(Hardware(), tmp_path, ranks=False))["Gradients fp32 lora"]
    assert _selftest._finding("", check).status == "fault"
