# GPT-2's smallest model (124M) with GPT-3's optimizer settings: half a million tokens per step, 10 billion in all.
# Text is tokenized with r50k_base, GPT-2's tokenizer, also when --vocab_size pads the vocabulary (to 50304, say).
# A token file with no header needs only --vocab_size, and no tokenizer.
architecture: gpt2
num_layers: 12
d_model: 768
seq_len: 1024
val_fraction: 0.005

dtype: auto
global_batch_size: 512
micro_batch_size: 16  # 64 fits on an 80 GB GPU. Add --compile on a GPU.
train_steps: 19073
optimizer: adamw
learning_rate: 6.0e-4
lr_scheduler: cosine
warmup_ratio: 0.0375
min_lr_ratio: 0.1
weight_decay: 0.1
eval_interval: 250
eval_iters: 20
save_interval: 1000
