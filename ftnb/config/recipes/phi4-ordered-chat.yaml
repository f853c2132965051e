# LoRA on Phi-4, with conversations in the order of the file
version: 1
model:
  name: microsoft/phi-4
  quant: auto                 # the least lossy that fits
data:
  path:                       # rows with id and conversations, a list of role and content
  shuffle: false              # on any number of GPUs
  eval_size: 0
  max_length: 2048
  system_marker: "[RESEARCH INTRODUCTION]"   # a message that holds this becomes the system message
  unknown_roles: system       # a role that ftnb does not know is read as the system's
  max_bad: 0.5                # bad rows are skipped and named, up to this share of the file
  show: 3                     # log the first examples as the model sees them
  template: auto              # the model's own; plain uses the three lines below
  role_templates:
    system: "System: {content}\n\n"
    user: "Human: {content}\n\n"
    assistant: "Assistant: {content}\n\n"
lora:
  r: 16
  alpha: 32
train:
  epochs: 1
  batch_size: 16              # over all devices
  lr: 2.0e-4
run:
  output:                     # by default a new folder under runs/
  log_every: 50               # steps; never more than five minutes apart
