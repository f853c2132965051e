# WERSA, a linear-time language model, from random weights
version: 1
method: scratch
model:
  name: wersa                 # or any architecture of transformers, such as llama
  tokenizer: gpt2             # the vocabulary follows it
  overrides:
    hidden_size: 1600
    num_hidden_layers: 20
    num_attention_heads: 32
    intermediate_size: 6400
    hidden_act: gelu
    initializer_range: 0.02
    layer_norm_eps: 1.0e-5
    dropout: 0.1
    wersa_decomp_levels: 2
    wersa_random_features: 1024
data:
  path:                       # text, or a Dataset or DatasetDict folder with input_ids
  max_length: 1024
  eval_size: 0
  unknown_ids: drop           # rows with ids outside the vocabulary; replace writes the unknown token
train:
  epochs: 20
  steps: 65000                # the smaller of the two wins
  batch_size: 32              # over all devices
  lr: 3.0e-5
  schedule: linear
  warmup: 0.1
  max_warmup: 1000
  optimizer: adamw_8bit
  weight_decay: 0.01
  max_grad_norm: 1.0
  seed: 42
run:
  output:                     # by default a new folder under runs/
  log_every: 1
  save_every: 500
  keep: 2
