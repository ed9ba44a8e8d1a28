import copy

import pytest
import torch
from pytest import approx

from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.dpo.cases import BETA, encode_side, pairs
from tests.recipes.dpo.test_losses import assert_same_history, train_on_ranks
from tests.recipes.sft_llama_fsdp.cases import BATCH, call, history_of, train_reference, write_records
from tests.tiny_models import load_reference, reference_loss, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

WEIGHTS = {"desirable_weight": 1.5, "undesirable_weight": 0.7}


def thumbs():
    records = [{"prompt": each["prompt"], "completion": each["rejected"]} for each in pairs()]
    return [record | {"label": index % 3 > 0} for index, record in enumerate(records)]


def answers_of(record):
    return {record["label"]: "completion"} if "label" in record else {True: "chosen", False: "rejected"}


def kto_by_formula(model, reference, step):
    """The step's loss, and its KL term."""

    def log_ratio(asked, answered, key):
        side = encode_side({"prompt": asked["prompt"], key: answered[key]}, key)
        return reference_loss(reference, [side]).detach() - reference_loss(model, [side])

    partners = zip(step, [step[-1], *step], strict=False)
    others = [log_ratio(own, other, key) for own, other in partners for key in answers_of(other).values()]
    kl, total = torch.stack(others).mean().detach().clamp(min=0), 0
    for record in step:
        for good, key in answers_of(record).items():
            gain = BETA * (log_ratio(record, record, key) - kl)
            loss = 1.5 * (1 - torch.sigmoid(gain)) if good else 0.7 * (1 - torch.sigmoid(-gain))
            total = total + loss / len(answers_of(record))
    return total / len(step), kl.item()


def train_by_formula(flags, records, epochs=1):
    model, kls = load_reference(flags["base_model"]), []
    reference = load_reference(flags["reference_model"]) if flags["reference_model"] else copy.deepcopy(model)

    def loss_of(model, step):
        loss, kl = kto_by_formula(model, reference, step)
        kls.append(kl)
        return loss

    return train_reference(model, records, epochs, loss_of), kls


@pytest.fixture(scope="module")
def kto(flags, tmp_path_factory):
    """The reference is a worse model than the policy, so that the KL term is above 0."""
    folder = tmp_path_factory.mktemp("kto")
    own = {"loss": "kto", "reference_model": save_tiny_model(folder / "other", initializer_range=0.2)}
    return flags | WEIGHTS | own | {"data_path": write_records(folder / "thumbs.jsonl", thumbs())}


@pytest.mark.parametrize("with_pairs", [False, True])
def test_loss_and_gradient_equal_the_formula_with_the_kl_of_the_whole_step(kto, tmp_path, with_pairs):
    records = [*thumbs()[:4], *pairs()[4:]] if with_pairs else thumbs()
    own = {"data_path": write_records(tmp_path / "data.jsonl", records)}
    flags = kto | own | ({"reference_model": None} if with_pairs else {})
    call("train", **flags, output_dir=tmp_path / "run")
    expected, kls = train_by_formula(flags, records)
    assert_same_history(tmp_path / "run", expected)
    assert read_metrics(tmp_path / "run", "kl") == approx(kls, rel=1e-3, abs=1e-4) and max(kls) > 0.1


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"fsdp": "none", "micro_batch_size": 3}, {"fsdp": "full_shard", "share_prefixes": False}]),
        pytest.param(3, [{"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"}], marks=pytest.mark.slow),
    ],
)
def test_no_micro_batch_engine_or_number_of_ranks_changes_the_result(kto, tmp_path, ranks, layouts):
    dev = {"dev_path": write_records(tmp_path / "dev.jsonl", thumbs()[:BATCH])}
    train_on_ranks([kto | dev | each | {"output_dir": tmp_path / str(at)} for at, each in enumerate(layouts)], ranks)
    expected, _ = train_by_formula(kto, thumbs())
    for at in range(len(layouts)):
        assert_same_history(tmp_path / str(at), expected)
        assert read_metrics(tmp_path / str(at), "eval_loss")[0] == approx(expected["loss"][0], rel=1e-5)


def test_a_shuffled_run_continues_in_its_second_epoch(kto, tmp_path):
    flags = kto | {"shuffle": True, "num_epochs": 2, "val_set_size": 2, "lora_rank": 2}
    call("train", **flags, output_dir=tmp_path / "whole")
    call("train", **flags, output_dir=tmp_path / "parts", stop_after_steps=3)
    call("train", **flags, output_dir=tmp_path / "parts")
    assert history_of(tmp_path / "parts") == history_of(tmp_path / "whole")


def test_a_step_without_bad_answers_logs_no_reward_for_them(kto, tmp_path):
    records = sorted(thumbs(), key=lambda record: not record["label"])
    call("train", **kto | {"data_path": write_records(tmp_path / "data.jsonl", records)}, output_dir=tmp_path / "run")
    assert all(record["label"] for record in records[:BATCH])
    for name in "reward_rejected", "reward_margin":
        only_good, mixed, _ = read_metrics(tmp_path / "run", name)
        assert only_good is None and mixed
    assert read_metrics(tmp_path / "run", "reward_chosen")[0]


@pytest.mark.parametrize("size", [{"global_batch_size": 1}, {"gradient_accumulation_steps": 1}])
def test_a_step_of_one_answer_is_refused(kto, size):
    with pytest.raises(UserError, match="at least 2"):
        call("train", **kto | {"global_batch_size": None} | size)


@pytest.mark.slow
def test_loss_gradient_and_rewards_equal_trls_on_the_same_ids(kto, tmp_path):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    call("train", **kto, train_steps=1, output_dir=tmp_path / "run")
    rows = []
    for record in thumbs()[:BATCH]:
        ids, trained = encode_side(record, "completion")
        start = trained.index(True)
        rows.append(
            {"prompt_ids": ids[:start], "completion_ids": ids[start:][: sum(trained)], "label": record["label"]}
        )
    for index, row in enumerate(rows):
        row["KL_completion_ids"] = rows[index - 1]["completion_ids"]
    model, reference = (load_reference(kto[name]) for name in ("base_model", "reference_model"))
    arguments = KTOConfig(str(tmp_path), use_cpu=True, bf16=False, beta=BETA, report_to="none", **WEIGHTS)
    strings = Dataset.from_list([{"prompt": "a", "completion": "b", "label": True}])
    trainer = KTOTrainer(model, reference, arguments, train_dataset=strings, processing_class=tiny_tokenizer())
    value = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    value.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    names = {"kl": "kl", "reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected"}
    theirs = {ours: trainer._metrics["train"][name][0] for ours, name in names.items()}
    for key, expected in (theirs | {"loss": value.item(), "grad_norm": norm.item()}).items():
        assert read_metrics(tmp_path / "run", key)[0] == approx(expected, rel=1e-5), key
