# With no flags: a toy of DeepSeek-V2's architecture, pretrained for a minute and cached, learns the built-in task.
# With --base_model_path and --train_dataset: one epoch of ESFT on your own model and data.
presets_inherit: true  # The other files in this folder start from these values, as any --config file does.
seq_len: 2048
val_set_size: 0.05
max_val_set_size: 500
global_batch_size: 16
lr_scheduler: linear
warmup_ratio: 0.05
