# FSDP2, least memory: weights, gradients and optimizer state are all sharded.
fsdp: full_shard
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
val_set_size: 0
preview_tokens: 0
