# The sizes of Qwen3-30B-A3B, from random weights, for four nodes of eight 80 GB GPUs.
# To continue the published model, give --model_name Qwen/Qwen3-30B-A3B-Base --pretrained.
architecture:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
  rope_theta: 1000000.0
  max_position_embeddings: 32768

ep_size: 8
fsdp: true
activation_checkpointing: true
seq_len: 4096
global_batch_size: 1024
micro_batch_size: 4
learning_rate: 3.0e-4
warmup_ratio: 0.01
min_lr_ratio: 0.1
weight_decay: 0.1
train_steps: null  # One epoch.
val_fraction: 0
eval_interval: 0
eval_iters: null
