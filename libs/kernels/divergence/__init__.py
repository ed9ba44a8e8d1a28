"""Two linear heads and the divergence between their distributions, for distillation."""
