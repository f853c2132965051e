"""Every byte that Weights & Biases would be sent, read from an offline run."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ftnb.models._tiny import save_tiny

SETTINGS = [
    *("model=secret-model", "data=secret-rows.jsonl", "data.system=A secret prompt", "data.system_marker=[secret]"),
    *("data.columns.prompt=secret_question", "data.columns.response=secret_answer", "data.eval_size=1"),
    *("data.role_templates.user=secret: {content}", "train.steps=1", "train.batch_size=2", "run.trackers=wandb"),
]
GRPO = ["objective=grpo", "preference.rewards=valid_json,secret_rewards:secret_score", "preference.max_new_tokens=2"]
SCRIPT = """
import sys, ftnb
from ftnb.config._pairs import from_arguments
ftnb.trl_trainer(from_arguments(sys.argv[1:])).train()
"""


def uploads():
    """The run's log of records, and its files. A record may be split between blocks, whose headers are cut out."""
    (run,) = Path("wandb").glob("offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    records = b"".join(log[at + 7 : at + 2**15] for at in range(0, len(log), 2**15))
    return records, [path.name for path in (run / "files").rglob("*")]


@pytest.mark.parametrize(
    ("command", "curves"),
    [
        (["-m", "ftnb", "train", "run.report_time=0", *GRPO], ["train/reward_2", "eval/reward_2"]),
        (["-m", "ftnb", "train", "run.report_time=0"], ["train/loss", "eval/loss"]),
        (["secret_script.py", *GRPO], ["train/reward_2", "eval/reward_2"]),
    ],
    ids=["grpo", "sft", "trl_trainer"],
)
@pytest.mark.extended
def test_wandb_gets_no_text_or_path_of_the_users(command, curves, tmp_path):
    save_tiny("secret-model")
    rows = [{"secret_question": f"A secret {n}?", "secret_answer": f"A secret {n}"} for n in range(3)]
    Path("secret-rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("secret_rewards.py").write_text("def secret_score(completions):\n    return [1] * len(completions)")
    Path("secret_script.py").write_text(SCRIPT)
    Path("home").mkdir()
    git = "git init -q && git remote add origin ../secret.git && git -c user.name=a -c user.email=a commit -qm a"
    subprocess.run(f"{git} --allow-empty", shell=True, check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    environment |= dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path / "home"))
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SAVE_CODE": "true"}
    done = subprocess.run([sys.executable, *command, *SETTINGS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    records, files = uploads()
    private = ["secret", str(tmp_path), sys.prefix, "pydantic==", socket.gethostname()]
    assert ([text for text in private if len(text) > 5 and text.encode() in records], files) == ([], [])
    assert all(text.encode() in records for text in [*curves, "batch_size"])
