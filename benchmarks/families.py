"""Full-size models on a card: what is planned, against what two steps take. Their weights are zeros and take no disk.

python benchmarks/families.py SHAPES [NAME ...]      SHAPES holds a folder with the config.json of each model below

On a mock T4, put `MOCK_T4_DRY=1 tests/cuda/mock_t4/run` before it. The last model takes two cards: it is measured as
one rank, with the other pretended, which spoils the values but not the sizes.
"""

import json
import math
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

import ftnb
from ftnb.config._learning import LoraSettings, ModelSettings
from ftnb.distributed._fsdp import local, quantising_on, shard
from ftnb.hardware._machine import GIB
from ftnb.models._load import load_model
from ftnb.models._spec import meta_model, model_spec
from ftnb.models._tiny import tiny_tokenizer
from ftnb.planner._trace import one_pass
from ftnb.scoring._log_probs import KernelConfig, LogProbModel

TOKENS = dict.fromkeys(["gemma-3-4b", "gemma-4-E2B", "qwen3.5-4b", "ministral-3-3b", "qwen3-vl-4b"], 2048)
TOKENS |= {"gpt-oss-20b": 1024, "qwen3-30b-a3b": 2048}


def stored_shapes(spec):
    model = meta_model(spec)
    for name, tensor in model.state_dict().items():
        if spec.stored_as == "mxfp4" and tensor.ndim == 3:
            blocks = [len(tensor), tensor.shape[2], tensor.shape[1] // 32]
            yield from [(f"{name}_blocks", "U8", [*blocks, 16]), (f"{name}_scales", "U8", blocks)]
        elif name not in model.all_tied_weights_keys:
            yield name, "BF16", list(tensor.shape)


def save_zeros(path, tensors):
    table, end = {}, 0
    for name, kind, sizes in tensors:
        start, end = end, end + math.prod(sizes) * (1 if kind == "U8" else 2)
        table[name] = {"dtype": kind, "shape": sizes, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)


def save_weightless(shape, folder):
    spec, places = model_spec(ModelSettings(name=shape), "lora", LoraSettings()), {}
    spec.architecture.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = list(stored_shapes(spec))
    for start in range(0, len(tensors), 40):
        save_zeros(path := Path(folder, f"model-{start}.safetensors"), own := tensors[start : start + 40])
        places |= {name: path.name for name, *_ in own}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def measured(shape):
    tokens = TOKENS[shape.name]
    config = ftnb.Config(
        model=save_weightless(shape, "model"),
        data={"path": "rows.jsonl", "eval_size": 0, "cache_dir": "cache"},
        train={"batch_size": 2, "steps": 2},
        run={"output": "run", "report_time": 0},
    )
    Path("rows.jsonl").write_text("".join(json.dumps({"text": letter * (tokens - 1)}) + "\n" for letter in "abcd"))
    plan, run = ftnb.plan(config), ftnb.train(config)
    cards, (start,) = [gpu for event in run.metrics("memory") for gpu in event["gpus"]], run.metrics("start")
    peak, reserved = (max(card[key] for card in cards) / GIB for key in ("peak", "reserved"))
    how = f"{start['quant']}, {start['precision']}, {start['path']} path, {start['recompute']} layers recomputed"
    sizes = f"{plan.peak_gib:.2f} GiB planned, {peak:.2f} peak, {reserved:.2f} reserved"
    return f"{shape.name}, {tokens} tokens ({how}): {sizes}"


def measured_as_one_of_two(shape):
    tokens, device = TOKENS[shape.name], torch.device("cuda", 0)
    plan = ftnb.plan(model=shape, data={"max_length": tokens}, gpu="2xt4")
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    settings = ModelSettings(name=save_weightless(shape, "model"), quant=plan.quant, precision=plan.precision)
    with quantising_on(device):
        loaded = load_model(spec := model_spec(settings, "lora", LoraSettings()), torch.device("cpu"))
    whole = sum(weight.nbytes for weight in loaded.parameters() if not weight.requires_grad) / GIB
    model = LogProbModel(loaded, spec.dtype, KernelConfig(gpu=True)).train()
    shard(model, False, False, SimpleNamespace(group=torch.distributed.group.WORLD), device)
    moments = [local(weight).clone() for weight in model.parameters() if weight.requires_grad for _ in range(2)]
    for _ in range(2):
        one_pass(model, [tokens], 1.0, plan.fit["recompute"])
    peak, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    del moments  # AdamW's
    how = f"{plan.quant}, {whole:.2f} GiB of weights, {plan.fit['recompute']} layers recomputed"
    sizes = f"{plan.peak_gib:.2f} GiB planned, {peak:.2f} peak, {reserved:.2f} reserved"
    return f"{shape.name}, {tokens} tokens ({how}): {sizes}"


if __name__ == "__main__":
    for name in sys.argv[2:] or TOKENS:
        shape = Path(sys.argv[1], name).resolve()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print((measured_as_one_of_two if name == "qwen3-30b-a3b" else measured)(shape), flush=True)
