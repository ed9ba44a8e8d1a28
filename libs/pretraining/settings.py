"""The flags that every pretraining recipe has. The recipe adds those of its model and its tokenizer."""

from typing import Annotated, Any

from pydantic import Field

from libs.data import TokenData
from libs.training import TrainSettings


class PretrainSettings(TrainSettings):
    train_path: str | None = None
    """The training data: token files, text, or records such as JSON Lines. Give a file, a folder, a glob, or a weighted
    mix such as a.bin:0.7,b.bin:0.3. The default is the source code of Python's standard library."""
    text_column: str = "text"
    """The key or column of each record that holds its text."""
    skip_bad_records: bool = False
    """Skip and count the records that have no text. Without this flag, such a record is an error."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of each data source, taken from its end, to hold out for validation when there is no --dev_path."""
    mask_documents: bool = False
    """Let each token attend only to its own document. Without this flag, it also sees earlier documents in its row."""
    trust_remote_code: bool = False
    """Allow a Hugging Face tokenizer to run the Python code that comes with it."""
    fp8: bool = False
    """Multiply in 8-bit floating point in the blocks' linear layers, with torchao. Use it with --compile, on an H100,
    an RTX 4090 or later. The head and any experts keep --dtype."""

    free_on_resume = TrainSettings.free_on_resume | {"train_path", "trust_remote_code"}

    def unused(self) -> dict[str, str]:
        return super().unused() | ({"val_fraction": "--dev_path is the validation data"} if self.dev_path else {})

    def token_data(self, **options: Any) -> TokenData:
        """The data that these flags name. `options` are further arguments of `TokenData`, or replace a flag's value."""
        names = {"train_path", "dev_path", "text_column", "skip_bad_records", "val_fraction", "mask_documents"}
        return TokenData(**self.model_dump(include=names) | options, trust_remote_code=self.trust_remote_code)
