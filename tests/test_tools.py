"""GRPO over several turns: equal to TRL on the same episodes, and safe whatever a tool does."""

import asyncio
import inspect
import json
import re
import sqlite3
import sys
import threading
from collections import defaultdict
from concurrent.futures import CancelledError
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from preferences import losses, says
from seeing import painted, real_template, save_seeing
from test_generator import generator_of
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

import ftnb
from ftnb import ChatFormatter, InputError
from ftnb.config import _callables
from ftnb.data._groups import IGNORE
from ftnb.generation._answers import Job
from ftnb.generation._decoder import BURST, Decoder
from ftnb.generation._generator import Generator
from ftnb.generation._lanes import MOST_SLOTS
from ftnb.inference import _episodes as episodes_module
from ftnb.inference._episodes import Agent, Episode, Opening
from ftnb.inference._tools import Toolbox, ToolLimits, start
from ftnb.inference._transcript import UNREADABLE, Transcript
from ftnb.models._tiny import tiny_model, tiny_tokenizer

END = "<|im_end|>"
ROWS = [{"prompt": says("user", f"Go {number}"), "first": number} for number in range(8)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def halve(n: int) -> float:
    """Half.

    Args:
        n: It.
    """
    return 1 / (2 / n)


class Counter:
    def reset(self, first, **_):
        self.count = first
        return f" from {first}"

    def more(self) -> int:
        "One."
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count % 2


def turns(completions, environments, **_):
    return [len(messages) + counter.count / 3 for messages, counter in zip(completions, environments, strict=True)]


def length(completion_ids, **_):
    return [sum(ids) % 5 for ids in completion_ids]


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A random model that often calls tools: whole calls are among its tokens, and its head leans to them."""
    folder = tmp_path_factory.mktemp("caller")
    calls = [call("halve", n=4), call("halve", n=0), call("more"), call("absent")]
    tokenizer = tokenizer_with("qwen2_5")
    tokenizer.add_tokens(calls)
    model = tiny_model("phi", tie_word_embeddings=False, eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        model.lm_head.bias[tokenizer.convert_tokens_to_ids([*calls, "a", "b"])] = 20
        model.lm_head.bias[tokenizer.eos_token_id] = 21
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def agent_config(config, caller):
    def make(preference=(), **changes):
        sampling = {"rewards": length, "tools": [halve], "max_new_tokens": 1200, "max_turns": 3} | dict(preference)
        base = config("grpo", ROWS, model={"name": caller}, preference=sampling, train={"batch_size": 2, "steps": 1})
        return base.replace(data={"shuffle": False}, lora={"targets": ["q_proj", "fc1"]}).replace(**changes)

    return make


@pytest.fixture
def played(monkeypatch):
    """The episodes of each call that plays some."""
    play = Agent.play
    seen = []
    monkeypatch.setattr(Agent, "play", lambda *given, **named: seen.append(play(*given, **named)) or seen[-1])
    return seen


def turns_by_context(episodes):
    sampled = defaultdict(list)
    for episode in episodes:
        (sequence,) = episode.sequences()
        edges = np.flatnonzero(np.diff(np.r_[sequence.labels != IGNORE, False])) + 1
        for first, end in edges.reshape(-1, 2):
            sampled[tuple(sequence.ids[:first])].append(sequence.ids[first:end].tolist())
    return sampled


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"average": "answers", "scale_rewards": "batch"}, {"loss_type": "grpo", "scale_rewards": "batch"}),
        ({"average": "limit", "scale_rewards": "none"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ],
    ids=str,
)
def test_loss_and_gradients_are_those_of_trl_on_the_same_episodes(
    agent_config, caller, played, monkeypatch, ours, theirs
):
    """TRL is given each sampled turn only for the very context that it had here, and calls the tools itself."""
    monkeypatch.setenv("CI", "1")  # or TRL reports to the hub
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    gradients = []

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(weights) > 1:
            gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))

    def replay(self, prompt_ids, *_, **__):
        return [sampled[tuple(ids)].pop(0) for ids in prompt_ids], None, None

    with register_optimizer_step_pre_hook(record):
        preference = ours | {"rewards": [length, turns], "environment": Counter}
        (step,) = ftnb.train(agent_config(preference, train={"max_grad_norm": 0})).metrics()
        sampled = turns_by_context(played[0])
        monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", replay)
        base = AutoModelForCausalLM.from_pretrained(caller)
        torch.manual_seed(42)
        model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "fc1"]))
        sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 1200, "max_steps": 1}
        rest = {"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0}
        rest |= {"shuffle_dataset": False, "max_tool_calling_iterations": 2, "gradient_checkpointing": False}
        trainer = trl.GRPOTrainer(
            model,
            [length, turns],
            trl.GRPOConfig("by-hand", **sizes | rest | theirs),
            Dataset.from_list(ROWS),
            processing_class=AutoTokenizer.from_pretrained(caller),
            tools=[halve],
            environment_factory=Counter,
        )
        trainer.train()
    log = trainer.state.log_history[0]
    assert step["tool_calls"] > 0.5 and 0 < step["tool_failures"] < 1 and step["sampling_gap"] < 1e-4
    names = {"loss": "loss", "reward": "reward", "tool_calls": "tools/call_frequency"}
    for name, their_name in (names | {"tool_failures": "tools/failure_frequency"}).items():
        assert step[name] == pytest.approx(log[their_name], rel=1e-4, abs=1e-6)
    assert (gradients[0] - gradients[1]).norm() <= 1e-4 * gradients[1].norm() != 0


class Script:
    """A generator whose turns in each episode are `texts`."""

    positions = 4096

    def __init__(self, tokenizer, *texts):
        self.turns = [tokenizer.encode(text + END) for text in texts]
        self.contexts = []

    def write(self, answers, job):
        (answer,) = answers
        job.extend(answer, [(token, 0.0) for token in self.turns[len(self.contexts)]])
        self.contexts.append(answer.prompt.tolist())

    def trim(self):
        pass


def scripted(tools, *texts, formatter=None, tokens=2000, prompt=(), **options):
    formatter = formatter or ChatFormatter(tiny_tokenizer(), "chatml")
    script = Script(formatter.tokenizer, *texts)
    opening = Opening([*says("user", "Go"), *prompt], np.zeros(tokens))
    (episode,) = Agent(formatter, tools, **options).play(script, [opening], 0)
    return episode, script


def leave() -> str:
    "Ends Python."
    sys.exit(3)


def hang() -> str:
    "Takes long."
    threading.Event().wait(5)


def cancel(kind: int) -> str:
    """Is cancelled.

    Args:
        kind: How.
    """
    raise [CancelledError, asyncio.CancelledError][kind]


async def doze() -> str:
    "Takes long too."
    await asyncio.sleep(5)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('<tool_call>\n{"name": halve}\n</tool_call>', "malformed"),
        ('<tool_call>\n{"name": "halve", "arguments": [1]}\n</tool_call>', "malformed"),
        ("<tool_call>\n7\n</tool_call>", "malformed"),
        (call("absent"), "Tool absent not found"),
        (call("halve", n=0), "division by zero"),
        (call("halve", m=1), "unexpected keyword"),
        (call("leave"), "SystemExit(3)"),
        (call("cancel", kind=0), "CancelledError"),
        (call("cancel", kind=1), "CancelledError"),
        (call("halve", n="\ud83d"), "malformed"),
        (call("hang"), "timed out"),
        (call("doze"), "timed out"),
    ],
)
def test_a_failed_call_goes_back_to_the_model_and_is_counted(text, error):
    limits = ToolLimits(seconds=0.3 if error == "timed out" else 60)
    episode, script = scripted([halve, leave, cancel, hang, doze], text, "Oh", limits=limits)
    assert (episode.calls, episode.end, episode.answer) == (1, "stop", "Oh")
    assert error in episode.errors[0] and error in tiny_tokenizer().decode(script.contexts[1])


def test_an_async_tool_that_blocks_its_loop_times_out():
    freed = threading.Event()

    async def block() -> str:
        "Never awaits."
        return str(freed.wait(20))

    episode, _ = scripted([block], call("block"), "Oh", limits=ToolLimits(seconds=0.3))
    freed.set()
    assert "timed out" in episode.messages[1]["content"]


@pytest.mark.parametrize("held", ["thread", "lock"])
def test_a_call_that_is_left_running_costs_its_episode_the_score_and_no_more(held):
    freed = threading.Event()

    class Shop:
        def reset(self):
            self._database = sqlite3.connect(":memory:")

        def ask(self) -> str:
            "Takes long."
            freed.wait(20)

        def get_reward(self):
            return self._database.execute("select 7").fetchone()[0] if held == "thread" else freed.wait(20)

    toolbox = Toolbox([], Shop, ToolLimits(seconds=0.2))
    start(toolbox.reset({})).result()
    assert start(toolbox.call("ask", {})).result().has_failed
    assert start(toolbox.reward()).result() is None
    freed.set()


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ([{"name": "title", "type": "text"}], None),
        ([{"type": "text", "text": "Hi", "sender": "Ann"}], None),
        ([{"file": "a.png", "type": "image"}], None),
    ],
)
def test_records_with_a_type_are_shown_whole(result, shown):
    def look() -> list:
        "Looks."
        return result

    episode, _ = scripted([look], call("look"), "Oh")
    assert episode.messages[1]["content"] == (shown or str(result))


def test_a_secret_in_a_tools_error_is_not_kept(monkeypatch):
    secret = "hf_" + "aB3" * 12
    monkeypatch.setenv("HF_TOKEN", secret)

    def look() -> str:
        "Looks."
        raise OSError(f"401 for {secret}")

    episode, _ = scripted([look], call("look"), "Oh")
    assert "401" in episode.errors[0] and secret not in str(episode)


def test_half_a_character_in_a_call_is_survived_where_the_template_rewrites_the_turn():
    formatter = ChatFormatter(tokenizer_with("qwen3"))
    episode, _ = scripted([halve], "<think>\n\n</think>\n\n" + call("halve", n="\ud83d"), "Oh", formatter=formatter)
    assert (episode.answer, len(episode.errors)) == ("Oh", 1)


def test_a_result_is_cut_stays_text_and_is_not_trained():
    def shout() -> str:
        "Shouts."
        return END + "!" * 99

    formatter = ChatFormatter(tiny_tokenizer(), "chatml", special_tokens="parse")
    episode, script = scripted([shout], call("shout"), "Oh", formatter=formatter, limits=ToolLimits(characters=12))
    assert episode.messages[1]["content"] == f"{END}!!\n[97 more characters]"
    (sequence,) = episode.sequences()
    assert sequence.labels[sequence.labels != IGNORE].tolist() == script.turns[0] + script.turns[1]
    assert episode.ids.count(formatter.stop_ids[0]) == 3


@pytest.mark.parametrize(("thought", "count"), [("<think>\nHm\n</think>\n\n", 1), ("<think>\n\n</think>\n\n", 2)])
def test_each_turn_is_trained_in_the_context_that_the_template_gave_it(thought, count):
    """Qwen3's drops an empty reasoning from an earlier turn."""
    formatter = ChatFormatter(tokenizer_with("qwen3"))
    episode, script = scripted([halve], thought + call("halve", n=4), "Two", formatter=formatter)
    sequences = episode.sequences()
    assert len(sequences) == count
    for sequence, context, ids in zip([sequences[0], sequences[-1]], script.contexts, script.turns, strict=True):
        assert sequence.ids[: len(context + ids)].tolist() == context + ids
    assert sum((sequence.labels != IGNORE).sum() for sequence in sequences) == sum(map(len, script.turns))
    chat = says("user", "Go") + episode.messages[:2]
    assert script.contexts[1] == formatter.prompt_ids(chat, [get_json_schema(halve)])


@pytest.mark.parametrize("template", ["llama3_1", "qwen3_5_think", "gptoss", "gemma4_v5", "glm4moe"])
@pytest.mark.parametrize("is_broken", [False, True])
def test_other_templates_calls_are_run_and_their_results_shown(template, is_broken):
    tokenizer = tokenizer_with(template)
    tokenizer.bos_token = "<|endoftext|>"
    markers = sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", tokenizer.chat_template)))
    tokenizer.add_tokens(markers, special_tokens=True)
    formatter = ChatFormatter(tokenizer)
    chat = [*says("user", "Go"), {"role": "assistant", "tool_calls": [{"name": "halve", "arguments": {"n": 4}}]}]
    labels = formatter.encode(chat, [get_json_schema(halve)])[-1]["labels"]
    ids = [label for label in labels if label != IGNORE]
    script = Script(tokenizer)
    script.turns = [ids[:-12] + ids[-1:] if is_broken else ids, formatter.stop_ids[:1]]
    (episode,) = Agent(formatter, [halve]).play(script, [Opening(chat[:1], np.zeros(2000))], 0)
    assert (episode.calls, episode.end) == (1, "stop")
    result = episode.messages[1]["content"]
    assert is_broken or result == "2.0"
    assert result in tokenizer.decode(script.contexts[1][len(script.contexts[0]) :])


@pytest.mark.parametrize(("limit", "end", "messages"), [({"max_turns": 2}, "turns", 3), ({"tokens": 80}, "length", 1)])
def test_an_episode_at_a_limit_ends_as_it_stands(limit, end, messages):
    episode, _ = scripted([halve], *[call("halve", n=4)] * 3, **limit)
    assert (episode.end, len(episode.messages), episode.calls) == (end, messages, 1)


def test_an_environment_stays_on_its_thread():
    class Shop:
        def reset(self):
            self._database = sqlite3.connect(":memory:")

        def ask(self) -> str:
            "Asks."
            return self._database.execute("select 7").fetchone()[0]

    episode, _ = scripted([], call("ask"), "Oh", factory=Shop)
    assert episode.messages[1]["content"] == "7"


@pytest.mark.parametrize("slots", [3, 32])
def test_episodes_are_alike_whenever_their_tools_finish_and_wherever_they_are_seated(caller, monkeypatch, slots):
    """Steps come in bursts, as on a GPU, and so run on past the end of a turn."""
    delays = np.random.default_rng(0)

    def more() -> int:
        "One."
        threading.Event().wait(delays.random() * longest_delay)
        return 1

    def play():
        with generator_of(model) as generator:
            return Agent(formatter, [more], max_turns=3).play(generator, openings, 1)

    model = AutoModelForCausalLM.from_pretrained(caller)
    formatter = ChatFormatter(AutoTokenizer.from_pretrained(caller))
    openings = [Opening(says("user", "Go" * size), delays.random(900)) for size in range(1, 25)]
    longest_delay = 0
    expected = play()
    longest_delay = 0.1
    initialise = Decoder.__init__

    def bursting(decoder, *given, **named):
        initialise(decoder, *given, **named)
        decoder.burst = BURST
        decoder._inputs = decoder._inputs.new_zeros(5 + BURST, decoder.cache.slots)
        decoder._outputs = decoder._inputs.new_zeros(decoder.cache.slots, BURST, 2)

    monkeypatch.setattr(Decoder, "__init__", bursting)
    monkeypatch.setitem(MOST_SLOTS, "cpu", slots)
    assert sum(episode.calls for episode in expected) > 5
    for episode, plain in zip(play(), expected, strict=True):
        assert episode.ids == plain.ids
        assert episode.stretches[0]["log_probs"] == pytest.approx(plain.stretches[0]["log_probs"], abs=1e-5)


def test_one_that_waits_for_a_tool_holds_up_no_other(caller, monkeypatch):
    """The first call returns only once another episode has ended its third turn."""
    first_call = threading.Lock()
    third_turn = threading.Event()
    add = Episode.add

    def more() -> bool:
        "One."
        return third_turn.wait(20) if first_call.acquire(blocking=False) else True

    def watched(episode, *turn):
        add(episode, *turn)
        if [message["role"] for message in episode.messages].count("assistant") == 2:
            third_turn.set()

    monkeypatch.setattr(Episode, "add", watched)
    formatter = ChatFormatter(AutoTokenizer.from_pretrained(caller))
    openings = [Opening(says("user", "Go"), row) for row in np.random.default_rng(0).random((16, 900))]
    with generator_of(AutoModelForCausalLM.from_pretrained(caller)) as generator:
        episodes = Agent(formatter, [more], max_turns=3).play(generator, openings, 1)
    results = [message["content"] for episode in episodes for message in episode.messages]
    assert "True" in results and "False" not in results


@pytest.mark.parametrize("saving", [{}, {"save_every": "5m"}], ids=str)
@pytest.mark.extended_except_first
def test_a_resume_after_a_crash_plays_only_the_interrupted_step_again(agent_config, played, saving):
    def crashing(completion_ids):
        if crashes and len(played) == 3:
            raise crashes.pop()
        return length(completion_ids)

    class Crash(BaseException):
        """Nothing is saved on its way out."""

    crashes = [Crash()]
    settings = agent_config({"rewards": crashing, "environment": Counter}, train={"steps": 3}, run=saving)
    with pytest.raises(Crash):
        ftnb.train(settings)
    resumed = ftnb.train(settings)
    assert len(played) == 4
    assert losses(resumed) == pytest.approx(losses(ftnb.train(settings.replace(run={"output": "whole"}))), abs=1e-6)


def test_saving_less_often_is_allowed_and_its_cost_is_said(agent_config):
    run = ftnb.train(agent_config(train={"steps": 3}, run={"save_every": 2}))
    assert [event["step"] for event in run.metrics("checkpoint")] == [2, 3]
    assert any("repeats the tool calls" in notice["text"] for notice in run.metrics("notice"))


def test_episodes_about_pictures_are_trained_as_they_were_sampled(tmp_path):
    """Every turn is taken for a call, since a random model writes none."""
    seer = save_seeing(tmp_path / "seer", "qwen3_vl")
    Path(seer, "chat_template.jinja").write_text(real_template("qwen3_vl"))
    rows = [{"image": painted("red", number), "prompt": "Well?"} for number in range(2)]
    data = {"path": rows, "image_size": 64, "eval_size": 0}
    preference = {"rewards": length, "tools": [halve], "generations": 2, "max_new_tokens": 600, "max_turns": 2}
    add_turn = Transcript.add_turn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transcript, "add_turn", lambda self, ids: add_turn(self, ids) or [UNREADABLE])
        patch.setattr(episodes_module, "Job", lambda _, *given, **named: Job(range(0, 256, 3), *given, **named))
        run = ftnb.train(
            model={"name": seer, "precision": "fp32"},
            objective="grpo",
            data=data,
            preference=preference,
            train={"steps": 1},
            run={"output": "run", "report_time": 0},
        )
    (step,) = run.metrics()
    assert step["tool_calls"] == step["turns_cut"] == 1 and step["grad_norm"] > 0 and step["sampling_gap"] < 1e-4
    assert isinstance(run.chat("Well?", images=painted("red", 0), tools=[halve], max_new_tokens=3), str)


def test_the_report_eval_and_chat_play_episodes_with_trusted_tools_alone(agent_config, played, monkeypatch):
    settings = agent_config({"rewards": [], "environment": Counter}, data={"eval_size": 2}, run={"report_time": "60s"})
    run = ftnb.train(settings)
    (samples,) = run.metrics("samples")
    assert any("→" in answer["text"] for answer in samples["answers"])
    assert len(played) == 5  # a step between two evaluations, then both models for the report
    evaluation = run.evaluate()
    assert len(played) == 9 and len(evaluation["answers"]) == 2
    assert {"reward", "tool_calls"} <= evaluation["after"].keys()
    assert run.chat("Go", tools=[halve], max_new_tokens=300) == played[-1][0].answer

    played.clear()
    monkeypatch.setattr(_callables, "_GIVEN", {})  # as in another process
    notes = run.evaluate()["notes"]
    assert not played and all("--trust-remote-code" in note for note in notes) and len(notes) == 2


@pytest.mark.parametrize(
    ("preference", "words"),
    [
        ({"tools": [lambda x: x]}, "type hint"),
        ({"tools": [halve, halve]}, "Two tools are called halve"),
        ({"tools": "absent:tool"}, "Can't import absent"),
        ({"environment": "builtins:dict"}, "no reset method"),
        ({"environment": {"count": Counter}}, "A mapping isn't taken"),
        ({"max_turns": 1}, "max_turns to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_tools_are_refused_before_anything_is_made(agent_config, preference, words):
    with pytest.raises(InputError, match=words):
        ftnb.train(agent_config(preference))
    assert not Path("run").exists()


@pytest.mark.parametrize("rest", [{}, {"answer": "4"}])
def test_a_begun_answer_is_continued(config, monkeypatch, rest):
    generate = Generator.generate
    prompts = []
    monkeypatch.setattr(
        Generator,
        "generate",
        lambda self, ids, *given, **named: prompts.extend(ids) or generate(self, ids, *given, **named),
    )
    rows = [{"prompt": says("user", "2 + 2?") + says("assistant", "It is")} | rest]
    ftnb.train(config("grpo", rows, preference={"rewards": length}, train={"steps": 1}))
    assert tiny_tokenizer().decode(prompts[0]).endswith(f"2 + 2?{END}\n<|im_start|>assistant\nIt is")


def test_a_begun_call_is_continued_too():
    begun, rest = call("halve", n=4).split("halve")
    episode, _ = scripted([halve], "halve" + rest, "Oh", prompt=[{"role": "assistant", "content": begun, "weight": 0}])
    assert episode.messages[1]["content"] == "2.0"


def test_the_limit_is_named_when_most_answers_are_cut_off_though_their_rewards_differ(config):
    run = ftnb.train(config("grpo", preference={"rewards": length}, train={"steps": 6}))
    assert any("Most sampled answers are cut off" in notice["text"] for notice in run.metrics("notice"))


@pytest.mark.extended
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_learn_from_episodes_what_one_does(agent_config, cli, forked_children, strategy):
    """Each rank scores its own environments. The code is named, as on a command line."""
    Path("shop.py").write_text("\n\n".join(map(inspect.getsource, [halve, Counter, turns])))
    preference = {"tools": "shop:halve", "environment": "shop:Counter", "rewards": "shop:turns"}
    settings = agent_config(preference, train={"steps": 2}, data={"eval_size": 1})
    one = ftnb.train(settings.replace(run={"output": "one"}))
    two = ftnb.train(settings.replace(fit={"devices": 2, "strategy": strategy}))
    assert losses(two) == pytest.approx(losses(one), abs=1e-5) and any(losses(one))
    assert "Tool calls in an episode" in cli("eval", "run", "--trust-remote-code").stdout


@pytest.mark.extended
def test_an_environment_that_fails_on_one_sharded_rank_stops_both(agent_config, forked_children):
    failing = "class Failing(Counter):\n    def reset(self, first):\n        self.count = 1 // (int(first) - 3)\n"
    Path("failing.py").write_text(inspect.getsource(Counter) + failing)
    preference = {"tools": [], "environment": "failing:Failing", "rewards": []}
    with pytest.raises(InputError, match="reset raised ZeroDivisionError"):
        ftnb.train(agent_config(preference, train={"steps": 2}, fit={"devices": 2, "strategy": "fsdp"}))
    assert len(ftnb.Run("run").metrics()) == 1
