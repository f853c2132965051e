"""The main job, as users call it."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import trl
import yaml
from peft import AutoPeftModelForCausalLM, PeftModel
from processes import python
from stock import sequences_in, stock_step
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BertConfig, BitsAndBytesConfig, CpmAntConfig

import ftnb
from ftnb.models._tiny import save_tiny, tiny_tokenizer
from ftnb.run_data._config_data import config_data

SHORT = {"train.batch_size": 4, "train.steps": 8, "train.lr": 3e-3, "data.eval_size": 4, "run.eval_every": 2}


def test_the_command_line_fills_the_run_folder(cli, tiny, sums):
    Path("run.yaml").write_text(
        f"model: {{name: {tiny}}}\ndata: {{path: {sums}, eval_size: 4}}\ntrain: {{lr: 2e-4, epochs: 1}}"
    )
    done = cli("train", "run.yaml", "train.batch_size=8", "run.output=out", "model.quant=4bit")
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (config["version"], config["train"]["lr"], config["model"]["quant"]) == (1, 2e-4, "4bit")
    assert config["model"]["precision"] != "auto"
    events = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    assert [event["step"] for event in steps] == [1, 2, 3]
    assert {"loss", "lr", "grad_norm", "accuracy", "tokens", "computed_tokens", "seconds"} <= steps[0].keys()
    assert [event["step"] for event in events if event["event"] == "eval"] == [0, 3]
    assert (events[-1]["event"], events[-1]["status"]) == ("end", "finished")
    assert Path("out/checkpoints/step-3").is_dir()
    assert isinstance(AutoPeftModelForCausalLM.from_pretrained("out/adapter"), PeftModel)
    assert AutoTokenizer.from_pretrained("out/adapter").chat_template


@pytest.mark.parametrize(
    "changes",
    [
        {"model.precision": "fp16"},
        {"model.precision": "fp16", "method": "full"},
        {"model.precision": "fp16", "model.quant": "4bit"},
        {"model.precision": "bf16", "model.quant": "4bit", "train.optimizer": "paged_adamw"},
        {"model.precision": "bf16", "model.quant": "8bit", "train.optimizer": "paged_adamw_8bit"},
        {"model.precision": "fp32", "model.quant": "4bit", "lora.dora": True},
        {"model.precision": "bf16", "method": "full", "train.optimizer": "adamw_8bit"},
        {"method": "scratch", "train.schedule": "wsd"},
        {"lora.rslora": True, "fit.tuned": False},
    ],
    ids=lambda changes: " ".join(map(str, changes.values())),
)
@pytest.mark.extended_except_first
def test_it_learns_and_goes_on_after_each_evaluation(tiny, sums, changes):
    run = ftnb.train(model=tiny, data=sums, **SHORT, **changes)
    held_out = [event["loss"] for event in run.metrics("eval")]
    assert (len(held_out), held_out) == (5, sorted(set(held_out), reverse=True))
    assert all(event["grad_norm"] > 0 for event in run.metrics())
    assert run.result.name == ("model" if "method" in changes else "adapter")
    assert isinstance(run.chat("What is 2?", max_new_tokens=3), str)


def test_a_whole_run_equals_a_loop_written_with_stock_libraries(tiny, sums):
    settings = {"batch_size": 5, "epochs": 1, "lr": 1e-3, "warmup": 0, "schedule": "linear"}
    run = ftnb.train(
        model={"name": tiny, "precision": "fp32"},
        data={"path": sums, "shuffle": False, "eval_size": 0},
        method="full",
        train=settings | {"weight_decay": 0.5, "max_grad_norm": 0.5},
    )
    examples, model = sequences_in(config_data(run.config, print).train), AutoModelForCausalLM.from_pretrained(tiny)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.5 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=5)
    for first, event in zip(range(0, 24, 5), run.metrics(), strict=True):
        batch = [examples[index] for index in range(first, min(first + 5, 24))]
        loss, gradients = stock_step(model, batch)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        assert [event["loss"], event["grad_norm"]] == pytest.approx([loss, norm], rel=1e-4)
        assert event["computed_tokens"] < event["tokens"] == sum(len(example.ids) for example in batch)
        optimizer.step()
        schedule.step()
        model.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(run.result)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def test_stock_peft_gets_the_logged_loss_from_the_adapter(tiny, sums):
    run = ftnb.train(model={"name": tiny, "quant": "4bit", "precision": "fp32"}, data=sums, **SHORT)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(tiny, quantization_config=nf4, device_map="cpu")
    model, held_out = (
        PeftModel.from_pretrained(base, run.result, is_trainable=True),
        sequences_in(config_data(run.config, print).held_out),
    )
    loss, _ = stock_step(model.train(), [held_out[index] for index in range(4)])
    assert loss == pytest.approx(run.metrics("eval")[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize(("kind", "path"), [("gpt2", "tuned"), ("mamba", "plain"), ("mixtral", "tuned")])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.extended_except_first
def test_other_architectures_train_resume_and_answer(sums, kind, path, method):
    settings = {"model": save_tiny("model", kind), "data": sums, "method": method, "data.eval_size": 4}
    ftnb.train(**settings, train={"steps": 1, "lr": 2e-3})
    run = ftnb.train(**settings, train={"steps": 3, "lr": 2e-3})
    assert [(event["step"], event["path"]) for event in run.metrics("start")] == [(0, path), (1, path)]
    assert run.metrics("eval")[-1]["loss"] < run.metrics("eval")[0]["loss"]
    assert isinstance(run.chat("Hi", max_new_tokens=2), str)


def test_a_model_stored_in_4_bits_stays_so(tiny, sums):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    for part in (AutoModelForCausalLM.from_pretrained(tiny, quantization_config=nf4), tiny_tokenizer()):
        part.save_pretrained("small")
    run = ftnb.train(model={"name": "small", "precision": "fp16"}, data=sums, **SHORT)
    assert (run.config.model.quant, run.metrics("start")[0]["path"]) == ("4bit", "tuned")
    assert run.metrics("eval")[-1]["loss"] < run.metrics("eval")[0]["loss"]
    with pytest.raises(ftnb.InputError, match="stored quantised"):
        ftnb.train(model="small", data=sums, method="full")


def test_the_same_call_finds_its_folder_and_a_changed_one_starts_beside_it(tiny, sums):
    state = torch.get_rng_state()
    first, again, other = (ftnb.train(model=tiny, data=sums, train={"steps": 1, "seed": seed}) for seed in (0, 0, 1))
    assert first.path == again.path != other.path
    assert (len(first.metrics("start")), first.path.parent) == (1, Path("runs").absolute())
    assert repr(first).startswith("Run finished at step 1 of 1")
    assert first.plot().axes
    assert torch.get_rng_state().equal(state)


def test_remote_code_runs_only_when_asked_for(sums):
    folder = Path(save_tiny("custom"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("open('ran', 'w')")
    with pytest.raises(ftnb.InputError, match=r"model.trust_remote_code=true"):
        ftnb.train(model="custom", data=sums)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "head", "reason"),
    [
        ("bert", "BertModel", "an encoder .*sentence-transformers"),
        ("distilbert", "DistilBertForMaskedLM", "an encoder .*Trainer"),
        ("t5", "T5ForConditionalGeneration", "an encoder-decoder .*Seq2SeqTrainer"),
        ("whisper", "WhisperForConditionalGeneration", "a speech model .*SpeechBrain"),
        ("wav2vec2", "Wav2Vec2ForCTC", "a speech model .*SpeechBrain"),
    ],
)
def test_a_model_of_another_kind_is_refused_with_a_library_that_trains_it(sums, kind, head, reason):
    AutoConfig.for_model(kind, architectures=[head]).save_pretrained("other")  # which has no tokenizer either
    for call in (ftnb.check, ftnb.plan, ftnb.train):
        with pytest.raises(ftnb.InputError, match=f"other is {reason}"):
            call(model="other", data=sums)


def test_models_that_cannot_be_trained(sums):
    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained("bert")
    CpmAntConfig(architectures=["CpmAntForCausalLM"]).save_pretrained("cpmant")
    for name in ("bert", "cpmant"):
        with pytest.raises(ftnb.InputError, match="not a causal language model"):
            ftnb.train(model=name, data=sums)
    Path(save_tiny("cut"), "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(ftnb.InputError, match=r"Can't load .*cut"):
        ftnb.train(model="cut", data=sums)


@pytest.fixture(scope="module")
def hub():
    """A stand-in on loopback that answers as the hub does for a gated model and for an unknown one."""

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "Can't read the config file missing.yaml"),
        (["model=owner/name", "data=missing.jsonl"], "missing.jsonl"),
        (["model=owner/name", "train.epocs=2"], "Did you mean train.epochs?"),
        (["model=owner/name", "train.lr=fast"], "train.lr can't be 'fast'"),
        (["model=owner/name", "run.output=file/run"], "run.output"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_one_message_and_exit_2(sums, arguments, message):
    Path("file").touch()
    data = [] if any("missing" in argument for argument in arguments) else [f"data={sums}"]
    offline = "import huggingface_hub as hub; hub.constants.HF_HUB_OFFLINE = True"
    assert_refused(
        python("-c", f"{offline}; from ftnb.cli._main import main; main()", "train", *arguments, *data), message
    )


def assert_refused(done, message):
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("name", "Hugging Face doesn't offer it"), ("gated", "is gated. Accept its terms")]
)
@pytest.mark.extended
def test_so_it_is_with_a_model_that_the_hub_withholds(cli, sums, hub, name, message):
    assert_refused(cli("train", f"model=owner/{name}", f"data={sums}", HF_ENDPOINT=hub, HF_HOME="empty"), message)


@pytest.mark.extended
def test_no_network(sums):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as closed:
        address = f"http://127.0.0.1:{closed.server_port}"
    impatient = "import time; time.sleep = lambda seconds: None; from ftnb.cli._main import main; main()"
    command = [sys.executable, "-c", impatient, "train", "model=owner/name", f"data={sums}"]
    environment = os.environ | {"HF_ENDPOINT": address, "HF_HOME": "empty"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "Can't reach Hugging Face" in done.stderr


def test_help_and_settings_need_no_torch():
    code = "import sys, ftnb.cli._main as m; m._app(); import ftnb; ftnb.Config(); ftnb.Run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ftnb.cli._train" in loaded
    assert not {"torch", "transformers"} & set(loaded)


def test_an_agent_chats_rewritten_turns_are_computed_as_one_tree(tiny):
    template = Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja"
    turns = [
        {"role": role, "content": f"{role} {n} " * 9, **({"reasoning_content": "Hmm."} if role == "assistant" else {})}
        for n in range(6)
        for role in ("user", "assistant")
    ]
    rows = [{"messages": [{"role": "system", "content": name * 90}, *turns]} for name in "ab"]
    data = {"path": rows, "template": str(template), "eval_size": 0}
    run = ftnb.train(model=tiny, data=data, train={"batch_size": 1, "epochs": 1}, run={"report_time": 0})
    for step, group in zip(run.metrics(), config_data(run.config, print).train, strict=True):
        nodes = len({tuple(one.ids[:end]) for one in group.sequences for end in range(1, len(one.ids) + 1)})
        assert len(group.sequences) == 6 and step["computed_tokens"] == nodes < step["tokens"] / 2
