"""The tuned path against stock transformers and peft, both on the card."""

import pytest
import torch
from test_equality import (  # noqa: F401
    test_16_bits_round_no_worse_than_stock,
    test_a_loaded_model_keeps_its_attention_cap,
    test_a_long_example_on_each_path,
    test_a_mixer_that_loses_its_state_between_chunks_is_left_out,
    test_a_state_is_inherited_along_a_tree,
    test_a_tree_of_any_depth,
    test_a_tree_of_many_short_branches_takes_its_mixers_apart,
    test_architectures,
    test_attention_of_an_unusual_kind_is_run_apart_in_a_flat_row,
    test_delta_nets_that_are_laid_out_otherwise,
    test_dropout_is_the_same_when_recomputed,
    test_int8_one_example_at_a_time,
    test_kinds_of_adapter,
    test_nf4,
    test_rope_that_depends_on_length,
    test_the_experts_balancing_loss_is_kept,
    test_the_rows_of_new_tokens,
    test_tiles_draw_the_same_dropout_in_both_passes,
    tuned,
)


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0)


@pytest.fixture
def attention_dropout(mock):
    return 0.0 if mock else 0.1  # the mock's attention has none
