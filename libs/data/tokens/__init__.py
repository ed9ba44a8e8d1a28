"""Pretraining data: tokenizers, token files, and batches of fixed-length windows."""
