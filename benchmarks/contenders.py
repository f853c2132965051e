"""ftnb and its peers, each training the same adapter on the same tokens, and reporting after every step."""

import io
import os
import random
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

if os.environ.get("FTNB_RACE_UNSLOTH"):  # it patches the libraries below, and so comes first
    import unsloth

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import ftnb
from ftnb.data.shapes._read_rows import read_rows
from ftnb.evaluation._held_out import config_data
from ftnb.hardware._machine import choose_precision, detect
from ftnb.models._spec import DTYPES

MODEL, RATE, SEED = os.environ.get("FTNB_RACE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), 2e-4, 42
NEW_TOKENS = 128  # in a sampled answer
DATA = Path(__file__).parents[2] / "shared" / "data"
WORKLOADS = [DATA / name for name in ("gsm8k_train.jsonl", "short_answers.csv", "policy_chats.jsonl")]


@dataclass(frozen=True)
class Contender:
    tool: str  # ftnb, TRL, Unsloth or transformers + peft
    micro_batch: int | None = None  # examples; for ftnb, tokens
    padding_free: bool = False
    recompute: bool | None = None  # None is the tool's default
    share_prefix: bool = True

    def __str__(self) -> str:
        if self.micro_batch is None:
            return f"{self.tool} at its defaults"
        return f"{self.tool}, micro-batch {self.micro_batch}{', padding-free' * self.padding_free}"


def rows_of(path: Path, count: int) -> list[dict]:
    """The first examples of a file as ids and labels, so that every contender trains the same tokens."""
    config = ftnb.Config(model=MODEL, data={"path": path, "limit": count * 2, "eval_size": 0, "max_length": 4096})
    examples = [one for group in config_data(config, lambda _: None).train for one in group.sequences]
    return [{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in examples[:count]]


def random_rows(count: int) -> list[dict]:
    """Rows of 100 to 500 tokens that share nothing, with their second halves trained."""
    draw = random.Random(SEED)
    rows = [draw.choices(range(3, 259), k=draw.randint(100, 500)) for _ in range(count)]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in rows]


def preference_rows(objective: str, count: int) -> list[dict]:
    """The first pairs or prompts, as messages. ftnb and TRL make the same tokens of them."""
    path = DATA / {"dpo": "dpo_orca_openai.jsonl", "grpo": "gsm8k_train.jsonl"}[objective]
    rows = islice(read_rows(ftnb.Config(data=path).data), count)
    if objective == "grpo":
        return [{"prompt": row.messages[:-1]} for row in rows]
    return [{"prompt": row.prompt, "chosen": row.chosen, "rejected": row.rejected} for row in rows]


def objective_of(rows: list[dict]) -> str:
    return "sft" if "input_ids" in rows[0] else "dpo" if "chosen" in rows[0] else "grpo"


def reward(completion_ids, **_):
    """It all but never ties, so ftnb skips no prompt."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def tokens(rows: list[dict]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def warm_up_rows(rows: list[dict]) -> list[dict]:
    if objective_of(rows) == "sft":
        return [{"input_ids": row["input_ids"][-32:], "labels": row["input_ids"][-32:]} for row in rows]
    short = {"prompt": ("user", "Say hi."), "chosen": ("assistant", "Hi."), "rejected": ("assistant", "No.")}
    return [{key: [{"role": short[key][0], "content": short[key][1]}] for key in row} for row in rows]


def _ftnb(contender: Contender, rows: list[dict], batch: int, quant: str, after_step: Callable, place: str) -> None:
    recompute = {None: "auto", True: "all", False: 0}[contender.recompute]
    ftnb.train(
        objective=(objective := objective_of(rows)),
        preference={"rewards": reward, "max_new_tokens": NEW_TOKENS} if objective == "grpo" else {},
        model={"name": MODEL, "quant": quant},
        data={"path": rows, "shuffle": False, "eval_size": 0, "max_length": 4096},
        train={"batch_size": batch, "lr": RATE, "schedule": "constant", "warmup": 0, "seed": SEED},
        fit={
            "devices": 1,
            "micro_tokens": contender.micro_batch,
            "recompute": recompute,
            "share_prefix": contender.share_prefix,
        },
        run={"output": place, "report_time": 0},
        listeners=[lambda event: event["event"] == "step" and after_step(event["loss"])],
    )


def _peer_model(quant: str, dtype: torch.dtype):
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if quant == "4bit" else {}
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(SEED)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, device_map=device, use_kernels=False, **options)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))


def _unsloth_model(quant: str):
    model, _ = unsloth.FastLanguageModel.from_pretrained(MODEL, max_seq_length=4096, load_in_4bit=quant == "4bit")
    return unsloth.FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, random_state=SEED)


def _trl(contender: Contender, rows: list[dict], batch: int, quant: str, after_step: Callable, place: str) -> None:
    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                after_step(logs["loss"])

    precision, objective = choose_precision("auto", detect())[0], objective_of(rows)
    batch *= 8 if objective == "grpo" else 1  # answers to each prompt
    micro_batch, ordered = (
        contender.micro_batch or min(batch, 8),
        {"train_sampling_strategy": "sequential", "max_length": None},
    )
    own = {
        "sft": ordered | {"padding_free": contender.padding_free},
        "dpo": ordered,
        "grpo": {"max_completion_length": NEW_TOKENS, "shuffle_dataset": False},
    }
    settings = getattr(trl, f"{objective.upper()}Config")(
        place,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        **own[objective],
        **({} if contender.recompute is None else {"gradient_checkpointing": contender.recompute}),
        learning_rate=RATE,
        lr_scheduler_type="constant",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # or a second GPU doubles the batch
    model = _unsloth_model(quant) if contender.tool == "Unsloth" else _peer_model(quant, DTYPES[precision])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [Report()]}
    given |= {"reward_funcs": reward} if objective == "grpo" else {}
    getattr(trl, f"{objective.upper()}Trainer")(model, args=settings, **given).train()


def _by_hand(contender: Contender, rows: list[dict], batch: int, quant: str, after_step: Callable, _: str) -> None:
    """transformers + peft in the barest loop, with the model's own loss."""
    dtype = DTYPES[choose_precision("auto", detect())[0]]
    model = _peer_model(quant, dtype).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(model.device.type, enabled=dtype == torch.float16)
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=contender.padding_free)
    for first in range(0, len(rows), batch):
        step, total = rows[first : first + batch], 0
        labels = sum(label != -100 for row in step for label in row["labels"][1:])
        for start in range(0, batch, contender.micro_batch):
            inputs = {
                key: value.to(model.device) if torch.is_tensor(value) else value
                for key, value in collate(step[start : start + contender.micro_batch]).items()
            }
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**inputs, num_items_in_batch=labels, use_cache=False).loss
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after_step(float(total))


def train(contender: Contender, rows: list[dict], batch: int, quant: str, after_step: Callable[[float], None]) -> None:
    """Trains on `rows`, `batch` at a step, and calls `after_step` with each step's loss."""
    tool = {"ftnb": _ftnb, "TRL": _trl, "Unsloth": _trl, "transformers + peft": _by_hand}[contender.tool]
    os.environ["CI"] = "1"  # or TRL reports to the hub
    with tempfile.TemporaryDirectory() as place, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        tool(contender, rows, batch, quant, after_step, place)
