# FSDP2 with less communication: the weights are gathered once per step, and stay gathered until the step ends.
fsdp: shard_grad_op
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
val_set_size: 0
preview_tokens: 0
