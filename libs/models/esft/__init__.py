"""Expert-specialized fine-tuning: scoring experts, selecting them, and storing the trained ones."""
