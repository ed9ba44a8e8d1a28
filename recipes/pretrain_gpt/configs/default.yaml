# A small model for a first run. It trains in about a minute on two CPU cores, and needs no network.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
architecture: modern
num_layers: 3
d_model: 96
seq_len: 128
val_fraction: 0.02

dtype: float32  # At this size a CPU gains nothing from bf16.
global_batch_size: 16
micro_batch_size: 16
train_steps: 400
optimizer: muon
learning_rate: 1.0e-2
lr_scheduler: linear
warmup_ratio: 0.02
eval_interval: 100
