"""The flags that every pretraining recipe has. The recipe adds those of its model and its tokenizer."""

import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from libs.data import Batching, TokenBatches, TokenData, Tokenizer
from libs.models import require_same_tokenizer
from libs.training import TrainSettings, open_checkpoint_of

logger = logging.getLogger(__name__)


class PretrainSettings(TrainSettings):
    train_path: str | None = None
    """The training data: token files, text, or records such as JSON Lines. Give a file, a folder, a glob, or a weighted
    mix such as a.bin:0.7,b.bin:0.3. The default is about 2 MB of Python's language reference and of the source code of
    its standard library."""
    anneal_path: str | None = None
    """The mix to train on during the decay of --lr_scheduler wsd, written as --train_path is. A source that both name
    goes on from where it was."""
    text_column: str = "text"
    """The key or column of each record that holds its text."""
    skip_bad_records: bool = False
    """Skip and count the records that have no text. Without this flag, such a record is an error."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of each data source, taken from its end, to hold out for validation when there is no --dev_path."""
    choice_path: str | None = None
    """Multiple-choice files (a,b) in the layout of HellaSwag, ARC or MMLU. Each evaluation logs each file's scores, as
    eval_accuracy/NAME and eval_accuracy_norm/NAME."""
    mask_documents: bool = False
    """Let each token attend only to its own document. Without this flag, it also sees earlier documents in its row."""
    trust_remote_code: bool = False
    """Allow a Hugging Face tokenizer to run the Python code that comes with it."""
    fp8: bool = False
    """Multiply in 8-bit floating point in the blocks' linear layers, with torchao. Use it with --compile, on an H100,
    an RTX 4090 or later. The head and any experts keep --dtype."""

    free_on_resume = TrainSettings.free_on_resume | {"train_path", "anneal_path", "choice_path", "trust_remote_code"}

    def unused(self) -> dict[str, str]:
        unused = super().unused() | ({"val_fraction": "--dev_path is the validation data"} if self.dev_path else {})
        return unused if self.lr_scheduler == "wsd" else unused | {"anneal_path": "it is for --lr_scheduler wsd"}

    def require_same_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Refuse an --init_from run that was trained with another tokenizer. A single file does not include its own."""
        if self.init_from and not Path(self.init_from).is_file():
            earlier = open_checkpoint_of(self.init_from, str(self.run_kind))
            require_same_tokenizer(earlier.run_dir, tokenizer, self.trust_remote_code)

    def token_data(self, **options: Any) -> TokenData:
        """The data that these flags name. `options` are further arguments of `TokenData`, or replace a flag's value."""
        names = {"train_path", "anneal_path", "dev_path", "val_fraction", "text_column", "skip_bad_records"}
        flags = self.model_dump(include=names | {"mask_documents"})
        return TokenData(**flags | options, trust_remote_code=self.trust_remote_code)

    def window_options(self) -> dict[str, bool]:
        """The recipe's arguments of `TokenData.batches` that decide which tokens a step reads."""
        return {}

    def planned_batches(self, data: TokenData, batching: Batching) -> TokenBatches | None:
        """The batches for `print_plan`. None, for a plan of full steps, if the built-in text is too short for one."""
        batches, _ = data.batches(batching, **self.window_options())
        found, rows = batches.order.phase(1).draws_after(1), batching.global_batch_size
        if found < rows and self.train_path:
            logger.warning("The data does not fill one step: it has %s rows of %s.", f"{found:,}", f"{rows:,}")
        return batches if found == rows or self.train_path else None
