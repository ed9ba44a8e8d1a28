# FSDP2 with the shards, and the optimizer's step, on the CPU: for a model that the GPUs cannot hold.
fsdp: full_shard offload
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
