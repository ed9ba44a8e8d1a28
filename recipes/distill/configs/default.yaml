# SmolLM2-360M-Instruct teaches SmolLM2-135M-Instruct, on a laptop. With --data_path, it trains for one epoch. Without,
# the student learns in 30 steps to answer a question about a list as its teacher does. For a GPU, start from qwen.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
seq_len: 1024
val_set_size: 0.05
max_val_set_size: 100
global_batch_size: 8
learning_rate: 5e-5
warmup_ratio: 0.1
