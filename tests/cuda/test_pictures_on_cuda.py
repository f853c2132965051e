"""Pictures on the card: against stock transformers and peft, in 4 bits and fp16, and through to an export."""

import pytest
import torch
from test_pictures_equality import (  # noqa: F401
    folder,
    test_answers_are_those_of_stock_generate,
    test_loss_and_gradients_on_every_path,
)
from test_pictures_runs import (  # noqa: F401
    seer,
    test_each_objective_depends_on_the_pictures,
    test_four_bits_and_fp16_stay_near_fp32,
    test_the_merged_model_is_checked_with_pictures_in_stock_transformers,
)


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0)
