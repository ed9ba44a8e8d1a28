# SmolLM2-135M-Instruct on a laptop. Without --data_path, it learns in 30 steps to name the second word of a list.
# For a GPU and a real task, start from gsm8k instead.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 1024
val_set_size: 0.05
max_val_set_size: 100
global_batch_size: 8
learning_rate: 1e-5
lr_scheduler: constant
eval_interval: 10
