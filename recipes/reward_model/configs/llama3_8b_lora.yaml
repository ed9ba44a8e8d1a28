# A reward model with LoRA on Llama 3.1 8B, for one GPU of 24 GB. The frozen bf16 weights take 14 GiB of it.
base_model: meta-llama/Llama-3.1-8B-Instruct
lora_rank: 16
activation_checkpointing: true
seq_len: 2048
global_batch_size: 32
num_epochs: 1
learning_rate: 5e-5
val_set_size: 0.02
eval_interval: 100
save_interval: 100
