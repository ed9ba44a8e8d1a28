# A Llama of 1.6 million parameters on the built-in text, as bytes. It needs no network and no GPU.
# With 12 heads, 4 layers, 96 positions and a batch of 12, each of --tp_size, --pp_size, --cp_size and --dp_size
# can be anything from 1 to 4.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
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
