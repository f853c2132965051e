"""ftnb and its peers, each training the same adapter on the same tokens, and reporting after every step.

Unsloth needs an older transformers than ftnb does, so it runs in an environment without ftnb. Only ftnb's own
contender imports it.
"""

import io
import os
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace

import torch

RATE, SEED = 2e-4, 42
NEW_TOKENS = 128  # in a sampled answer
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Contender:
    tool: str  # ftnb, TRL, Unsloth or transformers + peft
    micro_batch: int | None = None  # examples; for ftnb, tokens
    padding_free: bool = False
    recompute: bool | None = None  # None is the tool's default
    fit: dict = field(default_factory=dict, hash=False)  # ftnb's other settings

    def __str__(self) -> str:
        if self.micro_batch is None:
            return f"{self.tool} at its defaults"
        return f"{self.tool}, micro-batch {self.micro_batch}{', padding-free' * self.padding_free}"


@dataclass(frozen=True)
class Course:
    """What every contender trains: LoRA at r=16 on all linear layers, with `batch` rows in a step."""

    model: str
    rows: list[dict]
    batch: int
    quant: str  # none or 4bit; for ftnb alone, full trains every weight instead
    precision: str


def limit_memory(gib: float, tool: str = "ftnb") -> None:
    """A real card of that size also holds the CUDA context."""
    torch.cuda.set_per_process_memory_fraction(min((gib - 0.3) * 2**30 / torch.cuda.mem_get_info()[1], 1))
    if tool == "ftnb":
        from ftnb.hardware import _machine

        here = _machine.detect()
        smaller = replace(here, gpus=(replace(here.gpus[0], memory=int(gib * 2**30)),))
        _machine.detect = lambda: smaller


def objective_of(rows: list[dict]) -> str:
    return "sft" if "input_ids" in rows[0] else "dpo" if "chosen" in rows[0] else "grpo"


def reward(completion_ids, **_):
    """It all but never ties, so ftnb skips no prompt."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def warm_up_rows(rows: list[dict]) -> list[dict]:
    if objective_of(rows) == "sft":
        return [{"input_ids": row["input_ids"][-32:], "labels": row["input_ids"][-32:]} for row in rows]
    short = {"prompt": ("user", "Say hi."), "chosen": ("assistant", "Hi."), "rejected": ("assistant", "No.")}
    return [{key: [{"role": short[key][0], "content": short[key][1]}] for key in row} for row in rows]


def _ftnb(contender: Contender, course: Course, after_step: Callable, place: str) -> None:
    import ftnb

    def listen(event: dict) -> None:
        if event["event"] == "step":
            after_step(event["loss"])

    objective = objective_of(course.rows)
    recompute = {None: "auto", True: "all", False: 0}[contender.recompute]
    ftnb.train(
        objective=objective,
        preference={"rewards": reward, "max_new_tokens": NEW_TOKENS} if objective == "grpo" else {},
        method="full" if course.quant == "full" else "lora",
        model={"name": course.model, "quant": course.quant.replace("full", "none"), "precision": course.precision},
        data={"path": course.rows, "shuffle": False, "eval_size": 0, "max_length": 4096},
        train={"batch_size": course.batch, "epochs": 1, "lr": RATE, "schedule": "constant", "warmup": 0, "seed": SEED},
        fit={"devices": 1, "micro_tokens": contender.micro_batch, "recompute": recompute} | contender.fit,
        run={"output": os.environ.get("FTNB_RACE_OUTPUT", place), "report_time": 0},
        listeners=[listen],
    )


def peer_base(course: Course):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"dtype": DTYPES[course.precision], "device_map": "cuda:0" if torch.cuda.is_available() else "cpu"}
    if course.quant == "4bit":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
        )
    torch.manual_seed(SEED)
    return AutoModelForCausalLM.from_pretrained(course.model, use_kernels=False, **options)


def peer_model(course: Course):
    from peft import LoraConfig, get_peft_model

    model = peer_base(course)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))


def unsloth_model(course: Course, recompute: bool | None):
    from unsloth import FastLanguageModel

    recomputing = {"use_gradient_checkpointing": False if recompute is False else "unsloth"}
    numbers = {"dtype": DTYPES[course.precision], "load_in_4bit": course.quant == "4bit"}
    model, _ = FastLanguageModel.from_pretrained(course.model, max_seq_length=4096, **numbers, **recomputing)
    return FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, random_state=SEED, **recomputing)


def _trl(contender: Contender, course: Course, after_step: Callable, place: str) -> None:
    # Unsloth patches the libraries below, and so comes first.
    model = unsloth_model(course, contender.recompute) if contender.tool == "Unsloth" else peer_model(course)
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                after_step(logs["loss"])

    objective = objective_of(course.rows)
    batch = course.batch * (8 if objective == "grpo" else 1)  # answers to each prompt
    micro_batch = contender.micro_batch or min(batch, 8)
    options = {"max_length": None}
    if objective == "grpo":
        options = {"max_completion_length": NEW_TOKENS, "shuffle_dataset": False, "num_generations": 8}
    if contender.padding_free:
        options["padding_free"] = True
    if contender.recompute is not None:
        options["gradient_checkpointing"] = contender.recompute
    settings = getattr(trl, f"{objective.upper()}Config")(
        output_dir=place,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        warmup_steps=0,
        bf16=course.precision == "bf16",
        fp16=course.precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **options,
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # or a second GPU doubles the batch
    trainer = getattr(trl, f"{objective.upper()}Trainer")(
        model=model,
        args=settings,
        train_dataset=Dataset.from_list(course.rows),
        processing_class=AutoTokenizer.from_pretrained(course.model),
        callbacks=[Report()],
        **({"reward_funcs": reward} if objective == "grpo" else {}),
    )
    if objective != "grpo":
        trainer._get_train_sampler = lambda *_, **__: torch.utils.data.SequentialSampler(course.rows)
    trainer.train()


def _by_hand(contender: Contender, course: Course, after_step: Callable, _: str) -> None:
    """transformers + peft in the barest loop, with the model's own loss."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    rows, batch, dtype = course.rows, course.batch, DTYPES[course.precision]
    model = peer_model(course).train()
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


def train(contender: Contender, course: Course, after_step: Callable[[float], None]) -> None:
    """Trains, and calls `after_step` with each step's loss."""
    tool = {"ftnb": _ftnb, "TRL": _trl, "Unsloth": _trl, "transformers + peft": _by_hand}[contender.tool]
    os.environ["CI"] = "1"  # or TRL reports to the hub
    with tempfile.TemporaryDirectory() as place, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        tool(contender, course, after_step, place)
