"""Token files, tokenizers, record readers, chat rendering, packing and sampling."""

from libs.data.batches import Batch, Batches, Batching, MicroBatch
from libs.data.builtin import builtin_text
from libs.data.chat.conversation import Prompt, RecordError
from libs.data.chat.dataset import ChatData
from libs.data.chat.examples import Examples
from libs.data.chat.options import ChatOptions
from libs.data.chat.parsing.values import plain_keys
from libs.data.chat.template import ChatTemplate
from libs.data.files.cache import cache_entry
from libs.data.files.opening import file_form
from libs.data.files.records import BadRecords, read_records
from libs.data.files.sources import parse_sources, stamp_files
from libs.data.files.text_files import read_json, read_text, read_yaml
from libs.data.forest import Branch, Forest
from libs.data.groups import Group, GroupBatches, pack_groups
from libs.data.packing import pack
from libs.data.pairs import PairBatches
from libs.data.tokens.batches import TokenBatches
from libs.data.tokens.dataset import TokenData
from libs.data.tokens.documents import Corpus, HubCorpus, corpora_of
from libs.data.tokens.fineweb import prepare_lightgpt
from libs.data.tokens.tokenizer import Tokenizer, TransformersTokenizer, saved_tokenizer
from libs.data.tokens.vocabularies import load_tokenizer, train_bpe
from libs.data.tokens.writer import prepare_folder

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
    "Group",
    "GroupBatches",
    "HubCorpus",
    "MicroBatch",
    "PairBatches",
    "Prompt",
    "RecordError",
    "TokenBatches",
    "TokenData",
    "Tokenizer",
    "TransformersTokenizer",
    "builtin_text",
    "cache_entry",
    "corpora_of",
    "file_form",
    "load_tokenizer",
    "pack",
    "pack_groups",
    "parse_sources",
    "plain_keys",
    "prepare_folder",
    "prepare_lightgpt",
    "read_json",
    "read_records",
    "read_text",
    "read_yaml",
    "saved_tokenizer",
    "stamp_files",
    "train_bpe",
]
