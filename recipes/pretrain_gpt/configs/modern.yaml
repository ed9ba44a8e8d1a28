# Qwen3's dense architecture with Muon, for one epoch over your data.
# --depth N sets the size: N layers of width 64 × N. A depth of 12 gives the shape of GPT-2 124M.
architecture: modern
depth: 12
seq_len: 1024
val_fraction: 0.005

dtype: auto
global_batch_size: 256
micro_batch_size: 16  # Add --compile on a GPU.
num_epochs: 1
optimizer: muon
learning_rate: 2.0e-3
lr_scheduler: wsd
warmup_ratio: 0.01
weight_decay: 0.1
eval_interval: 250
eval_iters: 20
save_interval: 1000
