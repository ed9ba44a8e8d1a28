# SmolLM2-135M-Instruct on a laptop. With --data_path, it trains for one epoch. Without, it trains for 20 steps to
# write docstrings for Python functions. For a model with billions of parameters, start from llama3_8b instead.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 2048
val_set_size: 0.03
max_val_set_size: 500
global_batch_size: 8
learning_rate: 1e-4
warmup_ratio: 0.05
preview_tokens: 32
