# Llama 3.1 8B from random weights, on nodes of eight 80 GB GPUs: 4 million tokens per step.
# The sizes are written out here, so that --dry_run needs no access to Meta's gated repository.
# To train from random weights, add --train_path and --tokenizer. To continue from Meta's weights instead, add
# --train_path and --model_name meta-llama/Llama-3.1-8B --pretrained. That model's config then replaces these sizes.
original_flags: tutorial

architecture:
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 131072
  tie_word_embeddings: false
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000.0
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192

device: cuda
dtype: bfloat16
export_dtype: bfloat16
compile: true
tp_size: 2
fsdp: true

seq_len: 8192
global_batch_size: 512
micro_batch_size: 1
train_steps: 40000
learning_rate: 3e-4
warmup_steps: 2000
min_lr_ratio: 0.1
weight_decay: 0.1
eval_interval: 1000
eval_iters: 2
val_fraction: 0
