# The defaults of Stanford CS336's train.py. Add --config cs336 to that script's command line, and change nothing else.
# CS336Flags in original_flags.py translates the flags that differ from Ladle's.
original_flags: cs336
architecture: cs336
random_windows: true
train_steps: 200000
eval_interval: 2000
save_interval: 2000
learning_rate: 1.0e-3
min_lr_ratio: 0.1
weight_decay: 0.1
adam_beta1: 0.9
adam_beta2: 0.98
adam_eps: 1.0e-9
grad_clip: 0
