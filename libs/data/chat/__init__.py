"""Fine-tuning data: record schemas, chat templates, and packed batches."""
