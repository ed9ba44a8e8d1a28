"""Mixture-of-experts models: their layers, their routing, and where their weights are stored."""
