# A Qwen3-MoE of 4.0 million parameters on the built-in text, as bytes. It needs no network and no GPU.
# Each token visits 2 of 12 experts, so --ep_size can be anything from 1 to 4, as the other sizes can.
architecture:
  model_type: qwen3_moe
  hidden_size: 192
  num_hidden_layers: 4
  num_attention_heads: 12
  num_key_value_heads: 4
  num_experts: 12
  num_experts_per_tok: 2
  moe_intermediate_size: 128
  norm_topk_prob: true
  router_aux_loss_coef: 0.01
  tie_word_embeddings: true

seq_len: 96
global_batch_size: 12
micro_batch_size: 3
train_steps: 60
learning_rate: 3.0e-3
warmup_steps: 6
min_lr_ratio: 0.1
weight_decay: 0.1
val_fraction: 0.01
eval_interval: 30
eval_iters: 4
