# The defaults of LightGPT's pretrain.py. Add --config lightgpt to that script's command line, and change nothing else.
# LightGPTFlags in original_flags.py translates the flags that differ from Ladle's.
original_flags: lightgpt
architecture: lightgpt
random_windows: true
dropout: 0.1
optimizer: adafactor
learning_rate: 1.0e-2
lr_scheduler: constant
weight_decay: 0
ddp_sharding_level: 2
tensorboard: true
