# Tiny Shakespeare by bytes, on a CPU. Give the text as --train_path; its last tenth is held out.
architecture: modern
num_layers: 2
d_model: 64
seq_len: 64
tokenizer: bytes
val_fraction: 0.1

dtype: float32  # At this size a CPU gains nothing from bf16.
global_batch_size: 32
micro_batch_size: 32
train_steps: 400
optimizer: muon
learning_rate: 1.0e-2
lr_scheduler: wsd
warmup_ratio: 0.02
save_interval: 0
sample_tokens: 200
