# Full fine-tuning of Llama 3.1 8B, on eight GPUs of 80 GB: torchrun --nproc_per_node 8 train.py --config llama3_8b ...
base_model: meta-llama/Llama-3.1-8B-Instruct
fsdp: full_shard
seq_len: 4096
micro_batch_size: 2
global_batch_size: 128
num_epochs: 1
learning_rate: 1e-5
warmup_ratio: 0.03
min_lr_ratio: 0.1
val_set_size: 0.01
eval_interval: 200
save_interval: 200
preview_tokens: 0
