"""Judging a fine-tuned model: a sample answer during a run, and the examples that a run held out."""

import logging
from typing import Any

from libs.data import ChatData
from libs.data.images.processor import text_ids
from libs.errors import UserError
from libs.finetuning.source import ModelSource
from libs.generation import generate
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training.held_out import require_training_data

logger = logging.getLogger(__name__)


def preview(title: str, source: ModelSource, model: CausalLM, data: ChatData, mesh: Mesh, max_new_tokens: int) -> str:
    """Log the model's answer to one example beside the wanted answer, and return that text. Every rank must call this.

    The example is the shortest of the first eight validation examples, or of the training examples if there are none.
    """
    examples, tokenizer = data.dev or data.train, source.tokenizer
    prompt, wanted = examples.prompt(int(examples.lengths[:8].argmin()))
    stop_ids = {*data.stop_token_ids, *source.stop_token_ids}
    answer = generate(model, prompt, mesh, stop_ids=stop_ids, max_new_tokens=max_new_tokens, vocab_size=len(tokenizer))
    shown = (text_ids(prompt)[-100:], wanted[:max_new_tokens], list(answer))
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in shown)
    report = "{}\n  prompt: {!r}\n  wanted: {!r}\n  answer: {!r}".format(title, *texts)
    logger.info("%s", report)
    return report


def reload_split(source: ModelSource, convert: Any = None, **options: Any) -> ChatData:
    """The data of an opened run, split by `--val_set_size` as it was then. Its `dev` is what the run held out.

    `convert` and `options` are what the recipe gave to `ChatData` and `chat_options`. Changed data is refused.
    """
    settings = source.settings
    assert source.run_dir and settings.val_set_size, "only a run that held out examples has a split"
    try:
        data = ChatData(settings.chat_options(settings.data_path, **options), source.tokenizer, convert=convert)
    except UserError as error:
        raise UserError(
            f"The examples that {source.run_dir} held out are part of its training data, which cannot be read: {error} "
            "To evaluate on another file, give --data_path."
        ) from error
    require_training_data(source.run_dir, data.train.fingerprint, "--data_path")
    return data
