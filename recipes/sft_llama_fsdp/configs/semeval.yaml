# One epoch of relation extraction with SmolLM2. It needs --data_path: a file in OpenNRE's format.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
relation_prompt: short
seq_len: 512
micro_batch_size: 4
global_batch_size: 16
num_epochs: 1
learning_rate: 3e-4
lr_scheduler: linear
warmup_ratio: 0.05
save_interval: 100
val_set_size: 0
preview_tokens: 0
