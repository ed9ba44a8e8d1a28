# SmolLM2-135M-Instruct on a laptop. With --data_path, it trains for one epoch. Without, it trains for 24 steps to
# score a function's real docstring above a chatty or wrong one. For a large model, start from llama3_8b_lora instead.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 1024
val_set_size: 0.1
max_val_set_size: 500
global_batch_size: 8
learning_rate: 5e-5
warmup_ratio: 0.1
