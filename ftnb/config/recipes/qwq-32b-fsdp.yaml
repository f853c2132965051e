# LoRA on QwQ-32B with YaRN, sharded over eight H200s
version: 1
model:
  name: Qwen/QwQ-32B
  quant: none
  precision: bf16
  overrides:                  # these reach training and the merged model
    max_position_embeddings: 131072
    rope_parameters: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  path:                       # a save_to_disk folder with a text column
  limit:                      # use only this many rows
  max_length: 4096            # a longer text is split
  eval_size: 0
  pad_token: <|endoftext|>
  cache_dir:                  # where the tokens are kept; by default ~/.cache/ftnb
lora:
  r: 64
  alpha: 128
  dropout: 0.05
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
train:
  epochs: 1
  batch_size: 384             # over all devices
  lr: 3.0e-5
  schedule: cosine
  warmup: 0.03
  optimizer: adamw_8bit
  max_grad_norm: 0.3
run:
  output:                     # by default a new folder under runs/
  save_every: 500
  keep: 3
  merge: true
  trackers: [wandb]           # falls back to TensorBoard; see also run.entity and run.name
  project: qwq-32b
fit:
  devices: 8
  strategy: fsdp
  recompute: all
  cpu_offload: false
  timeout: 2h                 # how long a device waits for the others
