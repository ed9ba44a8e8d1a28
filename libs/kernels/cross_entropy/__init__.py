"""The output layer fused with its softmax, so that all the logits never exist at once."""
