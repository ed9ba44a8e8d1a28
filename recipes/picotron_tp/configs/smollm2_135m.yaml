# SmolLM2-135M from random weights, for one epoch over --train_path.
# To continue its pretraining instead, add --pretrained --learning_rate 1e-4.
original_flags: tutorial

model_name: HuggingFaceTB/SmolLM2-135M
# The model has 9 heads, so --tp_size can be 1, 3 or 9. The sequence length must be a multiple of --tp_size,
# and 1536 is a multiple of 3 as well as of powers of two.
seq_len: 1536
global_batch_size: 96
micro_batch_size: 4
num_epochs: 1
learning_rate: 1e-3
lr_scheduler: wsd
warmup_ratio: 0.02
weight_decay: 0.1
val_fraction: 0.005
eval_interval: 500
eval_iters: 4
min_lr_ratio: 0
