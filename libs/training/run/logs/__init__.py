"""Where a run reports its metrics: metrics.jsonl, the console, TensorBoard, W&B and the profiler."""
