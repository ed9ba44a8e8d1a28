# FSDP2 with nothing sharded: every rank holds the whole model and optimizer.
fsdp: no_shard
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
val_set_size: 0
preview_tokens: 0
