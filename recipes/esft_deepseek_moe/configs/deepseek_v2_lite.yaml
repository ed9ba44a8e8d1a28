# DeepSeek's train_ep.py: its command line and its --train_config file work as they are.
# original_flags.py has that file's defaults. The settings below are those that train_ep.py hard-codes.
original_flags: deepseek_v2_lite
base_model_path: deepseek-ai/DeepSeek-V2-Lite
chat_template: esft
val_set_size: 0.02
lr_scheduler: constant
keep_checkpoints: 5
export_best: true
