# A Llama of 1.6 million parameters on the built-in text, as bytes. It needs no network and no GPU.
# Its 12 heads, 4 layers, 96 positions and 12 rows divide by every size up to 4 on every axis.
original_flags: tutorial

seq_len: 96
global_batch_size: 12
micro_batch_size: 3
train_steps: 60
warmup_steps: 6
min_lr_ratio: 0.1
weight_decay: 0.1
val_fraction: 0.01
eval_interval: 30
eval_iters: 4
