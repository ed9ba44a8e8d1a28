"""Writing, reading and pruning checkpoints."""
