"""RMSNorm, with an optional residual add."""
