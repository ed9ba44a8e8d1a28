"""`ladle doctor MODEL`: say whether and how a model will train. It reads the config, and downloads no weights."""

from pathlib import Path

from libs.errors import UserError, printable
from libs.finetuning.positions import max_positions
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained
from libs.models.stored.quantized import require_known_format
from libs.training.run.file import RUN_FILE

_USUAL_LENGTH = 1024  # The default of --seq_len.
_PATHS = {
    "forest": "fast: examples are packed into rows, and a prefix that they share is computed once",
    "mixers": "fast: examples are packed into rows, and its recurrent or convolutional layers run on each sequence",
    "stock": "slow: transformers' own forward runs on one sequence at a time",
}


def names_a_model(path: Path) -> bool:
    """Whether `path` is a model's folder or could be a name on the Hub. A run that holds its final model is a run."""
    if path.exists():
        return (path / "config.json").is_file() and not (path / RUN_FILE).exists()
    # With a folder called runs, runs/typo is a mistyped path, and nothing to ask the Hub for.
    return not path.is_absolute() and (len(path.parts) == 1 or (len(path.parts) == 2 and not path.parent.exists()))


def examine_model(name: str, trust_remote_code: bool) -> bool:
    """Print the findings, and return whether the model will train."""
    base = Pretrained(name, trust_remote_code, weights=False)
    longest = max_positions(base) or _USUAL_LENGTH
    seq_len = min(longest, _USUAL_LENGTH)

    def build(length: int) -> CausalLM:
        return CausalLM(base.config, Kernels("torch"), seq_len=length, trust_remote_code=trust_remote_code)

    try:
        require_known_format(name, base.quantization)
        model = build(seq_len)
    except UserError as refusal:
        print(printable(f"{name} will not train. {refusal}"))
        return False
    rows = [
        ("path", f"{model.path} ({_PATHS[model.path]})"),
        ("model", model.describe()),
        ("parameters", f"{sum(parameter.numel() for parameter in model.parameters()):,}"),
        *(("checkpoint", line) for line in base.describe()),
    ]
    if longest > seq_len and model.path != "stock":
        try:
            if (long := build(longest)).path != model.path:
                rows.append((f"at --seq_len {longest}", long.describe()))
        except UserError as refusal:
            rows.append((f"at --seq_len {longest}", str(refusal)))
    print(printable(f"{name} will train."))
    for label, text in rows:
        print(printable(f"  {label:<12} {text}"))
    return True
