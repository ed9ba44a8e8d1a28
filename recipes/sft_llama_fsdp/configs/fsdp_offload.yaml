# FSDP2 with the weights and the optimizer state in CPU memory, for a model that does not fit on the GPUs.
fsdp: full_shard offload
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
val_set_size: 0
preview_tokens: 0
