"""What GRPO's rewards are shown."""

import json
from itertools import cycle
from pathlib import Path

import pytest

import ftnb
from ftnb.generation._answers import Completion
from ftnb.models._tiny import save_tiny, tiny_tokenizer
from ftnb.training._policy import ModelPolicy

ANSWER = "a<|im_start|>b"
PARSER = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": {"content": {}}}


@pytest.mark.parametrize(
    ("form", "marker", "parser"),
    [("text", "", None), ("text", "<|im_end|>", None), ("messages", "</s>\n", None), ("messages", "", PARSER)],
)
def test_rewards_see_all_but_the_stop_token(form, marker, parser, monkeypatch):
    model, tokenizer, seen = save_tiny("tiny"), tiny_tokenizer(), []
    tokenizer.add_special_tokens({"eos_token": "<|eos|>"})  # so that the template's stop token is another
    tokenizer.response_template = parser
    tokenizer.save_pretrained(model)

    def sample(self, prompts, sampling, seed):
        ends = cycle(["<|im_end|>", "<|eos|>"])
        rows = [[tokenizer.encode(ANSWER + next(ends)) for _ in range(sampling.answers)] for _ in prompts]
        return [[Completion(ids, "stop", [0.0] * len(ids)) for ids in answers] for answers in rows]

    def spy(completions):
        seen.extend(completions)
        return [0] * len(completions)

    monkeypatch.setattr(ModelPolicy, "sample", sample)
    turns = [(f"Say {n}", ANSWER + marker) for n in range(3)]
    rows = [
        {"prompt": asked, "response": answer}
        if form == "text"
        else {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}
        for asked, answer in turns
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = ftnb.train(
        objective="grpo",
        model=model,
        data={"path": "rows.jsonl", "eval_size": 1},
        train={"batch_size": 2, "steps": 1},
        preference={"rewards": ["exact_match", spy], "generations": 2},
        run={"output": "run", "report_time": 0},
    )
    assert seen == [ANSWER if form == "text" else [{"role": "assistant", "content": ANSWER}]] * 6
    assert [event["reward_exact_match"] for event in run.metrics() + run.metrics("eval")] == [1, 1, 1]
