"""Everything around the training loop: the run's folder, logs, signals and progress."""
