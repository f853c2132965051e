import math
import re
import threading
import time
from types import SimpleNamespace

import pytest
from IPython.core.events import EventManager, available_events

from ftnb.monitor import _dashboard, _memory, _progress
from ftnb.monitor._dashboard_view import DashboardState, board_html, board_text
from ftnb.run._folder import RunFolder


def step(number, **more):
    return {"event": "step", "step": number, "loss": 1 / number, "lr": 1e-4, "tokens": 100, "seconds": 0.5} | more


def board_of(*events):
    board = DashboardState()
    for event in events:
        board(event)
    return board


@pytest.fixture
def pages(monkeypatch):
    """What a notebook with a browser would be sent."""
    shown = []
    monkeypatch.setattr(_dashboard._Output, "show", lambda self, bundle: shown.append(bundle))
    monkeypatch.setattr(_dashboard, "kernel", object)
    monkeypatch.setattr(_dashboard, "has_browser", lambda: True)
    return shown


def test_a_page_stays_small_at_100_000_steps():
    page = board_html(board_of({"event": "start", "steps": 100_000}, *map(step, range(1, 100_001))))
    assert len(page) < 100_000 and "<img" in page and "step 100,000 of 100,000" in page


def test_sampled_answers_are_shown_as_text(capsys):
    answers = [{"text": "<b>4</b>\x1b[2J", "reward": 1.0}, {"text": "5", "reward": 0.0}]
    event = {"event": "samples", "step": 1, "prompt": "<i>2+2?", "answers": answers}
    page = board_html(board_of(event))
    assert "1  &lt;b&gt;4" in page and "&lt;i&gt;2+2?" in page
    _progress.ProgressMonitor()(event)
    assert "reward 1: <b>4</b>\\x1b[2J\n  reward 0: 5" in capsys.readouterr().out


def test_other_objectives_get_their_own_charts():
    def titles(*events):
        return re.search('<img alt="(.*?)"', board_html(board_of(*events)))[1].split(", ")

    assert titles(step(1)) == ["Loss", "Learning rate"]
    pairs = step(1, reward=0.1, margin=0.2, preference_accuracy=0.5)
    assert titles(pairs) == ["Loss", "Reward", "Reward margin", "Preference accuracy", "Learning rate"]
    sampled = [step(1, reward=0.25, groups_tied=0), {"event": "eval", "step": 1, "reward": 0.5}]
    assert titles(*sampled)[0] == "Reward" and "Held-out reward: 0.500" in board_text(board_of(*sampled))


def test_bad_numbers_are_named_and_text_stays_text():
    script = "<script>alert(1)</script>"
    page = board_html(
        board_of(
            {"event": "start", "model": "<img src=x>", "output": script},
            *(step(n, loss=loss) for n, loss in enumerate([1.0, None, math.inf, math.nan], 1)),
            {"event": "notice", "text": script},
            {"event": "end", "status": "failed", "reason": script},
        )
    )
    assert "not finite. (3 times)" in page and "<script" not in page and "<img src=x" not in page


def test_a_resumed_launch_shows_its_earlier_steps_and_is_not_redrawn_at_each(pages):
    with (folder := RunFolder("run")).claim():
        for number in range(1, 8):  # the last two were lost with the machine
            folder.log(step(number))
    display = _dashboard.default_display(folder, 50)
    began = time.monotonic()
    for event in [{"event": "start", "step": 5, "steps": 200}, *map(step, range(6, 201))]:
        display(event)
    assert len(pages) <= 1 + 2 * (time.monotonic() - began)
    assert "Training loss: 0.200" in pages[0]["text/plain"]
    display({"event": "end", "status": "finished", "step": 200})
    assert [event["step"] for event in display._board.curves] == list(range(1, 201))
    assert set(pages[-1]) == {"text/html", "image/png", "text/plain"}


def test_the_gpu_figure_follows_a_new_peak(monkeypatch):
    gpu, board = {"index": 0, "total": 2000}, DashboardState()
    monkeypatch.setattr(_memory, "_peak", lambda: gpu["peak"])
    monkeypatch.setattr(_memory, "_gpus", lambda cuda: [gpu])
    monitor, shown = _memory.MemoryMonitor(report=board), []
    for number, gpu["peak"] in enumerate([1000, 1020, 1040, 1040, 1900], 1):
        monitor(step(number))
        shown.append(board.memory["GPU 0 peak"][0])
    assert shown == [1000, 1000, 1040, 1040, 1900]


def test_the_heartbeat_ends_with_a_cell_whose_trainer_raised(monkeypatch):
    events = EventManager(None, available_events)
    monkeypatch.setattr(_progress, "kernel", lambda: SimpleNamespace(shell=SimpleNamespace(events=events)))
    over = _progress.start_heartbeat()
    assert not over.is_set()
    events.trigger("post_run_cell", None)
    assert over.is_set()


def test_watching_follows_a_live_run_to_its_end(pages):
    with (folder := RunFolder("run")).claim():
        folder.log({"event": "start", "step": 0, "steps": 2})
        watching = threading.Thread(target=_dashboard.watch, args=["run"], daemon=True)
        watching.start()
        for number in (1, 2):
            folder.log(step(number))
            while not (pages and f"Running at step {number} of 2" in pages[-1]["text/plain"]):
                assert watching.is_alive()
                time.sleep(0.05)
        folder.log({"event": "end", "status": "finished", "step": 2})
    watching.join(120)
    assert pages[-1]["text/plain"].startswith("Finished at step 2 of 2") and "image/png" in pages[-1]


def test_watching_outside_a_notebook_prints_a_summary(capsys):
    with (folder := RunFolder("run")).claim():
        folder.log(step(1))
    _dashboard.watch("run")
    assert "Died at step 1" in capsys.readouterr().out
