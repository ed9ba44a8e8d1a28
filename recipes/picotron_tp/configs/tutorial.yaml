# The Picotron tutorial script's defaults. This downloads the model's config and tokenizer, but not its weights.
original_flags: tutorial

model_name: HuggingFaceTB/SmolLM-360M-Instruct
num_hidden_layers: 32
num_attention_heads: 16
num_key_value_heads: 4
seed: 42
seq_len: 32
micro_batch_size: 1
gradient_accumulation_steps: 1
pp_engine: afab

# The defaults of torch's AdamW, with no schedule and no clipping.
learning_rate: 3e-4
lr_scheduler: constant
adam_beta1: 0.9
adam_beta2: 0.999
weight_decay: 0.01
grad_clip: 0

# The tutorial takes one step on random tokens. This preset trains on the built-in text, or on --train_path.
train_steps: 10
warmup_steps: null
val_fraction: 0
eval_interval: 0
eval_iters: null
