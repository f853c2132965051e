"""`make test-cuda` runs these on the machine's GPU, or else on the mock T4."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ftnb

MOCK = "mock_t4_kernels" in sys.modules


def pytest_report_header():
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"torch {torch.__version__} on {'a mock T4' if MOCK else ', '.join(cards) or 'no GPU'}"


@pytest.fixture(scope="session", autouse=True)
def _a_card():
    if not torch.cuda.is_available():
        pytest.exit("torch finds no GPU. `make test-cuda` runs these tests on a mock T4.", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(scope="session")
def mock():
    return MOCK


@pytest.fixture
def settings(tiny):
    """Writes a run's rows and its settings, and returns the name of the settings' file."""

    def write(rows, **changes):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = ftnb.Config(
            model=tiny,
            data={"path": "rows.jsonl", "eval_size": 2},
            train={"batch_size": 4, "steps": 4, "lr": 1e-3, "warmup": 0},
            run={"output": "run", "report_time": 0},
            fit={"devices": 1},
        )
        Path("run.yaml").write_text(config.replace(**changes).to_yaml())
        return "run.yaml"

    return write


@pytest.fixture(scope="session")
def assert_same_run():
    def figures(run):
        steps = [event[key] for event in run.metrics() for key in ("step", "loss", "grad_norm", "tokens")]
        return [*steps, *(event["loss"] for event in run.metrics("eval"))]

    def compare(run, expected, tolerance=1e-4):
        assert (run.status, expected.status) == ("finished", "finished")
        assert figures(run) == pytest.approx(figures(expected), rel=tolerance)
        weights = [load_file(*each.result.glob("*model.safetensors")) for each in (run, expected)]
        torch.testing.assert_close(*weights, atol=tolerance, rtol=0)

    return compare
