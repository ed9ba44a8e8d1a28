# Granite 3.1 1B-A400M: 24 layers of 32 experts, of which a token visits 8. It fits a laptop's 12 GiB in float32.
base_model_path: ibm-granite/granite-3.1-1b-a400m-instruct
seq_len: 1024
val_set_size: 64
score_tokens: 32768
global_batch_size: 32
learning_rate: 1e-4
lr_scheduler: linear
warmup_ratio: 0.05
