"""Training on pictures against stock transformers and peft, which take one row at a time from its own processor."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from seeing import SEEING, painted, save_seeing, stock_pair
from stock import assert_same_step, best_on, our_step, sequences_in, spec_of, stirred, take_gradients

from ftnb.generation._generator import Generator
from ftnb.generation._lanes import Options
from ftnb.launch._arguments import to_config
from ftnb.models._load import load_model
from ftnb.models._vision import attach_vision
from ftnb.run_data._config_data import config_data
from ftnb.scoring._kernels import PLAIN, KernelConfig
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._memory_settings import MemorySettings

WIDE, TALL, SMALL = painted("red", 0, (128, 64)), painted("green", 1, (64, 96)), painted("blue", 2)


def chat(*turns):
    def parts(turn):
        return [
            {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in turn
        ]

    return [
        {"role": ("user", "assistant")[at % 2], "content": turn if isinstance(turn, str) else parts(turn)}
        for at, turn in enumerate(turns)
    ]


CHATS = [
    chat([WIDE, "What colour?"], "Red."),
    chat([WIDE, "What shape is it?"], "Wide, and red."),
    chat([painted("blue", 3, (128, 64)), "What colour?"], "Blue."),
    chat(["Compare ", TALL, SMALL, " please."], "Green, blue.", ["And ", WIDE], "Red."),
    chat("No picture here?", "None."),
]


@pytest.fixture(scope="module")
def device():
    return torch.device("cpu")


@pytest.fixture(scope="module", params=SEEING)
def folder(request, tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp(request.param), request.param)


def both(folder, device, **model):
    """Our model with its examples, and the stock one with its processor's inputs."""
    data = {"path": [{"messages": one} for one in CHATS], "eval_size": 0, "image_size": 128}
    config = to_config(None, {"model": {"name": folder, **model}, "data": data, "lora": {"r": 4}})
    data, spec = config_data(config, print), spec_of(config)
    ours = stirred(load_model(spec, device)).eval()
    attach_vision(ours, spec, data.pictures, device)
    ours.save_pretrained("adapter")
    data.formatter.save("adapter")
    for name in ("config.json", "model.safetensors"):
        Path("adapter", "base").mkdir(exist_ok=True)
        Path("adapter", "base", name).symlink_to(Path(folder, name))
    data.formatter.save("adapter/base")
    stock, processor = stock_pair("adapter/base")
    inputs = []
    for messages in CHATS:
        images = [
            part["image"] for turn in messages for part in turn["content"] if "image" in part and isinstance(part, dict)
        ]
        text = processor.tokenizer.apply_chat_template(messages, tokenize=False)
        inputs.append(processor(text=[text], images=[images] if images else None, return_tensors="pt").to(device))
    return (
        ours,
        sequences_in(data.train),
        PeftModel.from_pretrained(stock, "adapter", is_trainable=True).to(device).eval(),
        inputs,
    )


def stock_step(stock, inputs, examples):
    total, loss = sum((one.labels != -100).sum() for one in examples), 0.0
    for given, example in zip(inputs, examples, strict=True):
        assert given["input_ids"][0].tolist() == example.ids.tolist()
        labels = torch.tensor(example.labels[None], device=stock.device)
        share = stock(**given, labels=labels, use_cache=False).loss * (example.labels != -100).sum() / total
        share.backward()
        loss += share.item()
    return loss, take_gradients(stock)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.extended_except(True)
def test_loss_and_gradients_on_every_path(folder, device, train_vision):
    ours, examples, stock, inputs = both(folder, device, train_vision=train_vision)
    expected = stock_step(stock, inputs, examples)
    assert any("language_model" not in name and "text_model" not in name for name in expected[1]) == train_vision
    paths = [KernelConfig(gpu=True), KernelConfig(), KernelConfig().without("flat_rows"), PLAIN]
    for kernels, memory in zip(paths, [(4096, 0), (4096, 2), (4096, 0), (100, 0)], strict=True):
        with closing(LogProbModel(ours, torch.float32, kernels)) as tuned:
            loss, gradients = our_step(ours, tuned, examples, MemorySettings(*memory))
        used = {name: one for name, one in gradients.items() if name in expected[1] or one.any()}
        assert_same_step((loss, used), expected, tolerance=3e-4)


@pytest.mark.extended_except_first
def test_answers_are_those_of_stock_generate(folder, device):
    ours, examples, stock, inputs = both(folder, device)
    prompts = [example.prompt() for example in examples]
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 271, "pad_token_id": 0}
    expected = [stock.generate(**given, **options)[0, -5:].tolist() for given in inputs]
    for kernels in (best_on(device).suiting(ours), PLAIN):
        with closing(LogProbModel(ours.eval(), torch.float32, kernels)) as tuned:
            generator = Generator([tuned], Options(notify=pytest.fail))
            assert [answer.ids for answer in generator.generate(prompts, [271], 5)] == expected


def test_questions_about_one_picture_share_its_tokens(folder, device):
    ours, examples, *_ = both(folder, device)
    with closing(LogProbModel(ours, torch.float32, KernelConfig())) as tuned:
        assert [len(tuned.batch([examples[0], examples[other]]).pictures) for other in (1, 2)] == [1, 2]
