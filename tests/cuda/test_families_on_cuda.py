"""Today's families against stock transformers and peft, both on the card."""

import pytest
import torch
from test_families import (  # noqa: F401
    base,
    test_a_model_that_turns_out_to_overflow_stays_in_fp16,
    test_a_quantised_base_is_read_as_stock_reads_it,
    test_experts_in_nf4_are_those_of_bitsandbytes,
    test_it_is_planned_within_a_twentieth,
    test_it_trains_in_4_bits_and_fp16_and_resumes,
    test_it_trains_unpadded_as_stock_does,
    test_its_adapter_and_its_merge_have_the_trained_loss_on_the_published_class,
    test_many_experts_at_once_learn_what_they_do_one_at_a_time,
    test_scaled_fp16_is_closer_to_fp32_than_bf16_is_where_plain_fp16_overflows,
    test_scaled_fp16_with_every_kind_of_adapter,
)


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0)
