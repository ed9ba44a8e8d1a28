# The modern preset, changed to reach the same loss on fewer tokens. docs/performance.md says what each change earns.
# --depth N sets the size: N layers of width 64 × N.
architecture: modern
depth: 12
tie_embeddings: false
d_ff_ratio: 2.5
seq_len: 1024
val_fraction: 0.005

dtype: auto
global_batch_size: 256
micro_batch_size: 16  # Add --compile on a GPU.
num_epochs: 1
optimizer: muon
learning_rate: 2.0e-3
scale_learning_rate: true  # The rate above is for this depth and batch, and is scaled to any other.
embedding_lr_ratio: 5
head_lr_ratio: 0.3
lr_scheduler: wsd
warmup_ratio: 0.01
decay_ratio: 0.5
muon_momentum: 0.85
adam_beta1: 0.8
weight_decay: 0.01
eval_interval: 250
eval_iters: 20
save_interval: 1000
