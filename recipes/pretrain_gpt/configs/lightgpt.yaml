# LightGPT's pretrain.py: add its command line as it is. LightGPTFlags in config.py translates the flags that differ.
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
