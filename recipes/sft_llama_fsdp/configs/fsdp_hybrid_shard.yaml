# FSDP2 over several nodes: the model is sharded within each node, and replicated across nodes.
fsdp: hybrid_shard
seq_len: 2048
global_batch_size: 64
learning_rate: 2e-5
warmup_ratio: 0.03
val_set_size: 0
preview_tokens: 0
