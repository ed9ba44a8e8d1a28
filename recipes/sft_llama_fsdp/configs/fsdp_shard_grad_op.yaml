# FSDP2 with less traffic: the weights are gathered once a step, and stay whole until its end.
fsdp: shard_grad_op
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
