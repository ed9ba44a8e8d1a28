"""Token files, tokenizers, record readers, chat rendering, packing and sampling."""

from libs.data.batches import Batch, Batches, Batching, MicroBatch, prefetch

__all__ = ["Batch", "Batches", "Batching", "MicroBatch", "prefetch"]
