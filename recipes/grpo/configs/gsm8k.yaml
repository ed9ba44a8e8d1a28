# Grade-school maths with LoRA, for one GPU of 24 GB. Give --data_path: GSM8K's train.jsonl, from
# openai/grade-school-math on GitHub. The reward is 1 if the answer's last number is the right one.
base_model: Qwen/Qwen2.5-1.5B-Instruct
reward: last_number
lora_rank: 16
seq_len: 1024
micro_batch_size: 4
max_new_tokens: 512
global_batch_size: 32
train_steps: 200
learning_rate: 1e-5
lr_scheduler: constant
warmup_steps: 10
mask_truncated: true
val_set_size: 256
eval_interval: 25
save_interval: 25
