# Granite 3.1 1B-A400M: 24 layers of 32 experts, of which each token uses 8. In float32 it trains in 12 GiB.
base_model_path: ibm-granite/granite-3.1-1b-a400m-instruct
seq_len: 1024
val_set_size: 64
score_tokens: 32768
global_batch_size: 32
learning_rate: 1e-4
lr_scheduler: linear
warmup_ratio: 0.05
