# The NYT10 fine-tuning script's flags and defaults. The flags that need translating are in original_flags.py.
original_flags: nyt10
seed: 15
seq_len: 2048
micro_batch_size: 2
gradient_accumulation_steps: 1
num_epochs: 1
learning_rate: 2e-5
min_lr_ratio: 0
weight_decay: 1e-4
adam_beta1: 0.9
adam_beta2: 0.95
grad_clip: 1.0
keep_checkpoints: 2
