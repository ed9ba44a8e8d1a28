"""The model card (README.md) of an export: its base model, how to load it, and what is known of its training."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from libs.data import read_text, read_yaml
from libs.errors import UserError
from libs.models.classifier import is_classifier
from libs.models.download import ADAPTER_CONFIG, read_model_json
from libs.models.export.allowed import CARD_FILE, is_public_name
from libs.models.lora import Adapter
from libs.models.pretrained import Pretrained
from libs.models.stored.multimodal import auto_class_of

logger = logging.getLogger(__name__)

_RUN_FILE, _METRICS_FILE = "run.yaml", "metrics.jsonl"
_INHERITED = ("license", "license_name", "license_link", "language")
_SETTINGS = (
    *("seq_len", "global_batch_size", "num_epochs", "optimizer", "learning_rate", "lr_scheduler", "weight_decay"),
    *("lora_rank", "dtype", "seed"),
)
_NF4_NOTE = (
    "The adapter was trained on the base model in NF4. To load the base in the same way, pass `quantization_config="
    'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'
)
_LOCAL_BASE_NOTE = "In a downloaded copy, first set `base_model_name_or_path` in adapter_config.json to the base model."
_CLASSIFIER_CODE = """from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(PATH)
model = AutoModelForSequenceClassification.from_pretrained(PATH, num_labels=1, pad_token_id=tokenizer.pad_token_id)"""
_LOADING = {
    "model": ("transformers", "AutoModelForCausalLM"),
    "LoRA adapter": ("peft", "AutoPeftModelForCausalLM"),
}


def write_model_card(
    folder: str | Path, base: Pretrained, run_dir: str | Path | None = None, step: int | None = None
) -> None:
    """Write README.md into `folder`, which holds a model or an adapter. An existing README.md is kept.

    `run_dir` is the run that trained the weights, and `step` the step that they are from. Inside `run.finish()`,
    `run_dir` may be left out. Cards get published, so this one names no file or folder of the user's.
    """
    folder = Path(folder).expanduser()
    if (folder / CARD_FILE).exists():
        logger.info("%s already exists, so no model card is written.", folder / CARD_FILE)
        return
    run = _run_of(folder, run_dir)
    is_whole = (folder / "config.json").exists()
    kind = "model" if is_whole else "LoRA adapter" if (folder / ADAPTER_CONFIG).exists() else "ESFT adapter"

    architectures = read_model_json(folder / "config.json").get("architectures")
    scores = Adapter(folder).has_score if kind == "LoRA adapter" else is_classifier(architectures)

    metadata: dict[str, Any] = {"tags": ["ladle"]}
    if not base.is_multimodal:  # Otherwise the Hub infers it from the model's class.
        metadata["pipeline_tag"] = "text-classification" if scores else "text-generation"
    if kind in _LOADING:
        metadata["library_name"] = _LOADING[kind][0]
    if base.shapes:
        earlier = _metadata_of(base.folder / CARD_FILE)
        metadata |= {key: earlier[key] for key in _INHERITED if key in earlier}
        # When a finished run is exported again, `base` is that run's model, and its card knows the real base.
        is_again = run.resolve() == base.folder.resolve()
        name = earlier.get("base_model") if is_again else base.name
        title, origin = f"Trained {kind}", f"This {kind} was made with Ladle"
        if is_public_name(name):
            metadata |= {"base_model": name, "base_model_relation": "finetune" if is_whole else "adapter"}
            origin += f" from the base model {_code(name)}, whose licence applies to it"
        elif not is_again:
            origin += f" from a local {_code(base.config.model_type)} model, whose licence applies to it"
        origin += "."
    else:
        title = f"Pretrained {base.config.model_type} model"
        origin = "This model was trained from random weights with Ladle."

    sections = [f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---", f"# {title}", origin, "## Use"]
    if kind in _LOADING:
        sections += ["`PATH` is this folder, or its name on the Hugging Face Hub."]
        if kind != "model" and "base_model" not in metadata:
            sections += [_LOCAL_BASE_NOTE]
        sections += [f"```python\n{_CLASSIFIER_CODE if scores else _loading_code(kind, base)}\n```"]
        if kind != "model" and Adapter(folder).quantize:
            sections += [_NF4_NOTE]
    else:
        sections += ["The adapter holds the trained experts. To get a whole model that transformers loads, run:"]
        sections += ["```bash\nladle run esft_deepseek_moe merge --adapter_dir PATH --output_dir merged\n```"]
    if facts := _training_facts(run, step):
        rows = (f"| {name} | {_code(value)} |" for name, value in facts.items())
        sections += ["## Training", "\n".join(["| | |", "|---|---|", *rows])]
    (folder / CARD_FILE).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def note_average(folder: Path, steps: list[int]) -> None:
    """Make the card in `folder` say that the weights are a mean, whose losses no log has."""
    row = f"| the weights are the mean of steps | {_code(', '.join(map(str, steps)))} |"
    card = re.sub(r"(?m)^\| \w+ at step .*\n", "", read_text(folder / CARD_FILE))
    (folder / CARD_FILE).write_text(re.sub(r"(?m)^\| the weights are from step .*", row, card), encoding="utf-8")


def run_settings(folder: Path, run_dir: str | Path | None) -> dict[str, Any]:
    """The run.yaml of the run whose export is `folder`, or nothing if it has none."""
    file = _run_of(folder, run_dir) / _RUN_FILE
    settings = read_yaml(file) if file.is_file() else None
    return settings if isinstance(settings, dict) and isinstance(settings.get("ladle"), dict) else {}


def _run_of(folder: Path, run_dir: str | Path | None) -> Path:
    is_finishing = folder.name == ".export.partial"  # run.finish() gives this folder, inside the run's folder.
    return Path(run_dir).expanduser() if run_dir else folder.parent if is_finishing else folder


def _loading_code(kind: str, base: Pretrained) -> str:
    library, loader = _LOADING[kind]
    if base.is_multimodal:
        library, loader = "transformers", auto_class_of(base.whole_config).__name__
        if kind != "model":
            return (
                f"from peft import PeftConfig, PeftModel\nfrom transformers import {loader}\n\n"
                f"base = {loader}.from_pretrained(PeftConfig.from_pretrained(PATH).base_model_name_or_path)\n"
                "model = PeftModel.from_pretrained(base, PATH)"
            )
    return f"from {library} import {loader}\n\nmodel = {loader}.from_pretrained(PATH)"


def _metadata_of(card: Path) -> dict[str, Any]:
    """The header of the base's card. A missing or malformed card is no reason to refuse an export."""
    with suppress(UserError, OSError, yaml.YAMLError):
        header = re.match(r"\s*---\r?\n(.*?)\n---", read_text(card), re.DOTALL)
        if header and isinstance(metadata := yaml.safe_load(header[1]), dict):
            return metadata
    return {}


def _training_facts(run_dir: Path, step: int | None) -> dict[str, Any]:
    if not (settings := run_settings(run_dir, run_dir)):
        return {}
    stamp = settings["ladle"]
    step = stamp.get("exported_step") if step is None else step  # Set if the best checkpoint was not the last.
    facts = {"recipe": stamp.get("recipe"), "the weights are from step": step}
    facts |= {name: settings.get(name) for name in _SETTINGS}
    facts["lora_rank"] = facts["lora_rank"] or None

    last: dict[str, dict[str, Any]] = {}
    if (run_dir / _METRICS_FILE).is_file():
        with (run_dir / _METRICS_FILE).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):  # A live or killed run's last line may be cut short.
                    row = json.loads(line)
                    if step is None or row["step"] <= step:
                        last |= {name: row for name in ("loss", "eval_loss") if isinstance(row.get(name), float)}
    facts |= {f"{name} at step {row['step']}": f"{row[name]:.4f}" for name, row in last.items()}
    versions = stamp.get("versions") or {}
    facts["versions"] = ", ".join(f"{name} {version}" for name, version in versions.items()) or None
    return {name: value for name, value in facts.items() if value is not None}


def _code(value: object) -> str:
    """`value` as Markdown code that cannot end its code span or its table cell."""
    text = "".join(char if char.isprintable() else " " for char in str(value))
    return "`" + text.replace("`", "'").replace("|", r"\|") + "`"
