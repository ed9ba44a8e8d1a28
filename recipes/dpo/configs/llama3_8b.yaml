# DPO on all of Llama 3.1 8B, on eight GPUs of 80 GB: torchrun --nproc_per_node 8 train.py --config llama3_8b ...
base_model: meta-llama/Llama-3.1-8B-Instruct
fsdp: full_shard
seq_len: 2048
micro_batch_size: 4
global_batch_size: 128
num_epochs: 1
learning_rate: 5e-7
warmup_ratio: 0.1
val_set_size: 0.02
eval_interval: 100
save_interval: 100
