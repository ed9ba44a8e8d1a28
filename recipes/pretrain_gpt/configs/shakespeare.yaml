# A byte-level model of Tiny Shakespeare, tuned to reach a validation loss of 1.88 in the least CPU time.
# Give the text as --train_path. Its last tenth is held out for validation.
architecture: modern
num_layers: 1
d_model: 64
num_heads: 4
num_kv_heads: 1
tie_embeddings: false
rope_theta: 50  # A small base suits a context of only 64 tokens.
seq_len: 64
tokenizer: bytes
val_fraction: 0.1

dtype: float32  # At this size a CPU gains nothing from bf16.
global_batch_size: 32
micro_batch_size: 32
train_steps: 205
optimizer: muon
muon_momentum: 0.85
learning_rate: 3.5e-2
embedding_lr_ratio: 5
head_lr_ratio: 0.3
lr_scheduler: wsd
warmup_ratio: 0.02
decay_ratio: 0.5
weight_decay: 0.01
adam_beta1: 0.8
adam_beta2: 0.99
eval_interval: 0
save_interval: 0
sample_tokens: 60
