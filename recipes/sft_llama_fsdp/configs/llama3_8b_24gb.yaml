# QLoRA on Llama 3.1 8B, for one GPU of 24 GB. The offloaded activations need 20 GiB of host memory.
# If your examples are shorter, lower seq_len.
base_model: meta-llama/Llama-3.1-8B-Instruct
lora_rank: 16
quantize: nf4
activation_checkpointing: true
activation_offload: true
seq_len: 81920
micro_batch_size: 1
global_batch_size: 32
num_epochs: 1
learning_rate: 2e-4
warmup_ratio: 0.03
val_set_size: 0.01
eval_interval: 200
save_interval: 200
preview_tokens: 0
