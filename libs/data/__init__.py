"""Token files, tokenizers, record readers, chat rendering, packing and sampling."""

from libs.data.batches import Batch, Batches, Batching, MicroBatch, prefetch
from libs.data.builtin import builtin_task, builtin_text
from libs.data.cache import cache_dir
from libs.data.records import BadRecords, Record, read_records
from libs.data.text_files import read_json, read_text, read_yaml

__all__ = [
    "BadRecords",
    "Batch",
    "Batches",
    "Batching",
    "MicroBatch",
    "Record",
    "builtin_task",
    "builtin_text",
    "cache_dir",
    "prefetch",
    "read_json",
    "read_records",
    "read_text",
    "read_yaml",
]
