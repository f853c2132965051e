"""What a steady step of a full-size model asks of the host and of the card's memory. These need no timing, or GPU.

MOCK_T4_DRY=1 tests/cuda/mock_t4/run .venv-cuda/bin/python benchmarks/counts.py [MODEL[:WORK] ...]

Each model is trained by QLoRA in fp16, within a T4's memory, on one step of 8 real rows, three times over. The second
step's kernels and bytes are counted, as they are captured. Then the third's operator calls from Python are. A compiled
function is one kernel, and so is an operator on a list of tensors. Bytes are those read and written outside products
and attention. The weights are zeros, so a mixture sends every token to the same experts: race.py --profile counts more.
WORK is one of race.py's, or `picture` for one picture through the model's tower. Long rows are counted without graphs,
since a step of several micro-batches replays some before any count could see them. So is Gemma 4, whose mock would
otherwise need over 22 GB of RAM. No weights are kept unpacked without --unpacked, with which it takes over 16 GB.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from contenders import limit_memory
from full_size import save_weightless
from shapes import shape_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForImageTextToText
from workloads import MODEL, SHARED, rows_for

import ftnb
from ftnb.scoring._kernels import KernelConfig
from ftnb.scoring._log_probs import LogProbModel

CASES = ["qwen3-4b", "qwen2.5-7b", "llama-3.1-8b", "ministral-3-3b", "phi-4", "gemma-3-4b", "gemma-4-E2B"]
CASES += ["qwen3.5-4b", "qwen3.5-4b:long", "lfm2-1.2b", "granite-4.0-h-1b", "olmo-hybrid-7b", "qwen3-vl-4b", "wersa"]
CASES += ["smollm3-3b", "qwen2.5-vl-3b"]
CASES += ["qwen3-30b-a3b@6", "gpt-oss-20b@6", "qwen3-vl-4b:picture", "gemma-3-4b:picture"]
T4_GIB = 14.56
PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "_grouped_mm", "gemm_4bit", "gemv_4bit")
LOOK_UPS = ("embedding", "index", "index_select", "gather")  # these read only what they write


def on_card(tree) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


def size(tensors: list[torch.Tensor]) -> int:
    """A broadcast tensor is only as large as its memory."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = self.kernels = self.bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        name, read, written = operator.overloadpacket.__name__, on_card((args, kwargs)), on_card(result)
        if operator.is_view or name == "_unsafe_view":
            return result
        self.calls += 1
        if "empty" in name or not (read or written):
            return result
        self.kernels += 1
        if name in LOOK_UPS:
            self.bytes += 2 * size(written)
        elif name not in PRODUCTS and "attention" not in name:
            self.bytes += size(read) + size(written)
        return result


class Counted(BaseException):
    """Ends training after the counted steps."""


def count(model: str, rows: list[dict], fit: dict) -> tuple[Counter, Counter, dict]:
    counters, start = [], {}

    def listen(event: dict) -> None:
        if event["event"] == "start":
            start.update(event)
        if event["event"] == "notice" and "more slowly" in event["text"]:
            print(event["text"], file=sys.__stderr__)
        if event["event"] != "step":
            return
        if counters:
            counters[-1].__exit__(None, None, None)
        if len(counters) == 2:
            raise Counted
        counters.append(Counter().__enter__())

    keep = LogProbModel.keep

    def keep_uncounted(model: LogProbModel, spare_bytes: int) -> None:
        """The second step unpacks the weights that the run keeps. No later one does, or it would show in its calls."""
        before = dict(vars(counters[0])) if len(counters) == 1 else None
        keep(model, spare_bytes)
        if before:
            counters[0].kernels = before["kernels"]
            counters[0].bytes = before["bytes"]

    LogProbModel.keep = keep_uncounted
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            ftnb.train(
                model={"name": model, "quant": "4bit", "precision": "fp16"},
                data={"path": rows * 3, "shuffle": False, "eval_size": 0, "max_length": 4096},
                train={"batch_size": len(rows), "epochs": 1},
                fit={"devices": 1} | fit,
                run={"output": f"{model}-run", "report_time": 0},
                listeners=[listen],
            )
    except Counted:
        return *counters, start
    raise RuntimeError("training ended before its third step")


def picture_for(config) -> dict[str, torch.Tensor]:
    """Of the one size that the tower takes, or else of 1,024 patches."""
    if hasattr(config, "image_size"):
        return {"pixel_values": torch.zeros(1, 3, config.image_size, config.image_size)}
    width = 3 * config.temporal_patch_size * config.patch_size**2
    return {"pixel_values": torch.zeros(1024, width), "image_grid_thw": torch.tensor([[1, 32, 32]])}


def count_picture(name: str) -> Counter:
    """A frozen tower reads each picture once in a run."""
    config = AutoConfig.from_pretrained(SHARED / "shapes" / name)
    config.text_config.num_hidden_layers = 0
    with torch.device("cuda"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    picture = {name: tensor.cuda() for name, tensor in picture_for(config.vision_config).items()}
    picture["pixel_values"] = picture["pixel_values"].half()
    with torch.no_grad(), Counter() as counter:
        model.base_model.get_image_features(**picture)
    return counter


def report(case: str, fit: dict, tokenizer: str) -> None:
    name, _, work = case.partition(":")
    if work == "picture":
        counter = count_picture(name)
        print(f"{case}: {counter.calls:,} operator calls, {counter.kernels:,} kernels, {counter.bytes / 1e9:.1f} GB")
        return
    with tempfile.TemporaryDirectory() as folder:
        shape = SHARED / "shapes" / name
        if not shape.exists():
            shape = Path(folder, "shape")
            shape_of(name).save_pretrained(shape)
        model = save_weightless(shape, f"{folder}/model")
        if work == "long" or name == "gemma-4-E2B":
            fit = fit | {"graphs": False}
        captured, steady, start = count(model, rows_for(work or "gsm8k", 8, tokenizer), fit)
    print(
        f"{case}: {steady.calls:,} operator calls, {captured.kernels:,} kernels, {captured.bytes / 1e9:.1f} GB "
        f"({start['micro_tokens']:,} tokens at a time, {start['recompute']} layers recomputed, "
        f"{'with' if start.get('graph_tokens') else 'no'} graphs)",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--fit", action="append", metavar="KEY=VALUE", help="in place of graphs=true")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--unpacked", action="store_true", help="keep weights unpacked in spare memory, as a run does")
    options = parser.parse_args()
    if not options.unpacked:
        KernelConfig.keepable = lambda *_: []
    settings = options.fit or ["graphs=true"]
    if not torch.cuda.is_available():
        parser.error("it counts on a GPU, or on the mock T4.")
    if len(options.cases) == 1:
        limit_memory(T4_GIB)
        report(options.cases[0], dict(setting.split("=") for setting in settings), options.tokenizer)
    else:  # an allocator each
        arguments = [f"--tokenizer={options.tokenizer}", *(f"--fit={setting}" for setting in settings)]
        if options.unpacked:
            arguments.append("--unpacked")
        ends = [subprocess.run([sys.executable, __file__, case, *arguments]) for case in options.cases]
        sys.exit(any(end.returncode for end in ends))
