"""Token files, tokenizers, record readers, chat rendering, packing and sampling."""

from libs.data.batches import Batch, Batches, Batching, MicroBatch, prefetch
from libs.data.builtin import builtin_task, builtin_text
from libs.data.cache import cache_dir, cache_entry
from libs.data.chat import ChatData, ChatOptions
from libs.data.chat_batches import Examples
from libs.data.chat_schemas import RecordError, plain_keys
from libs.data.chat_template import ChatTemplate, read_template
from libs.data.documents import Corpus, HubCorpus, corpora_of
from libs.data.fineweb import prepare_lightgpt
from libs.data.forest import Branch, Forest
from libs.data.packing import pack
from libs.data.records import BadRecords, Record, read_records
from libs.data.sources import parse_sources, stamp_files
from libs.data.text_files import read_json, read_text, read_yaml
from libs.data.token_batches import TokenBatches
from libs.data.token_data import TokenData
from libs.data.token_writer import prepare_folder
from libs.data.tokenizer import Tokenizer, TransformersTokenizer, saved_tokenizer
from libs.data.vocabularies import load_tokenizer, train_bpe

__all__ = [
    "BadRecords",
    "Batch",
    "Batches",
    "Batching",
    "Branch",
    "ChatData",
    "ChatOptions",
    "ChatTemplate",
    "Corpus",
    "Examples",
    "Forest",
    "HubCorpus",
    "MicroBatch",
    "Record",
    "RecordError",
    "TokenBatches",
    "TokenData",
    "Tokenizer",
    "TransformersTokenizer",
    "builtin_task",
    "builtin_text",
    "cache_dir",
    "cache_entry",
    "corpora_of",
    "load_tokenizer",
    "pack",
    "parse_sources",
    "plain_keys",
    "prefetch",
    "prepare_folder",
    "prepare_lightgpt",
    "read_json",
    "read_records",
    "read_template",
    "read_text",
    "read_yaml",
    "saved_tokenizer",
    "stamp_files",
    "train_bpe",
]
