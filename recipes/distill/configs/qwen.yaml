# Qwen2.5-7B-Instruct, in NF4, teaches Qwen2.5-0.5B-Instruct on one GPU of 24 GB. Give your prompts as --data_path.
base_model: Qwen/Qwen2.5-0.5B-Instruct
teacher_model: Qwen/Qwen2.5-7B-Instruct
teacher_quantize: nf4
seq_len: 2048
max_new_tokens: 512
global_batch_size: 64
learning_rate: 1e-5
eval_interval: 50
save_interval: 50
