"""A few prompts, a reward that differs within most groups, and the losses written out for one sample at a time."""

import copy
import json

import torch

from tests.recipes.sft_llama_fsdp.cases import COMMON, train_reference
from tests.tiny_tokenizer import tiny_tokenizer

NEW_TOKENS, TEMPERATURE, GROUP = 6, 0.8, 4
GRPO = {name: value for name, value in COMMON.items() if name != "preview_tokens"} | {
    **{"recipe": "grpo", "max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE, "num_generations": GROUP},
    "eval_interval": 0,
}
# The function also logs each sample's ids, which is how the tests learn what was sampled.
REWARD = """
def spread(completion_ids, kind, log_extra, **_):
    log_extra("ids", completion_ids)
    values = [sum(ids) % 7 / 10 for ids in completion_ids]
    return [{"equal": 0.1, "none": None if value < 0.2 else value}.get(k, value) for k, value in zip(kind, values)]
"""


def prompts(count=13):
    kinds = ["plain", "equal", "plain", "none"]
    return [{"prompt": "the cat " * (index % 3 + 1) + str(index), "kind": kinds[index % 4]} for index in range(count)]


def logged_groups(folder):
    rows = [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]
    for row in rows:
        message = {"role": "user", "content": row["prompt"]}
        row["prompt_ids"] = tiny_tokenizer().apply_chat_template(
            [message], add_generation_prompt=True, return_dict=False
        )
    return rows


def log_probs_of(model, prompt, ids):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
    return logits.log_softmax(-1)[range(len(ids)), ids]


def advantages_by_formula(rewards):
    values = torch.tensor([float("nan") if reward is None else reward for reward in rewards], dtype=torch.float64)
    known = values[~values.isnan()]
    return (
        ((values - known.mean()) / (known.std() + 1e-4)).nan_to_num().tolist() if len(known) > 1 else [0] * len(values)
    )


def step_loss(
    model, old, reference, groups, loss="dapo", beta=0, mask_truncated=False, clip_low=0.2, clip_high=None, weight=None
):
    high, per_sample = 1 + (clip_high or (4 if loss == "cispo" else clip_low)), []
    for group in groups:
        for ids, stopped, advantage in zip(
            group["ids"], group["stopped"], advantages_by_formula(group["rewards"]), strict=True
        ):
            if mask_truncated and not stopped:
                continue
            now = log_probs_of(model, group["prompt_ids"], ids)
            with torch.no_grad():
                before, first = (log_probs_of(each, group["prompt_ids"], ids) for each in (old, reference))
            ratio = (now - before).mean().exp().expand(len(ids)) if loss == "gspo" else (now - before).exp()
            terms = -torch.min(ratio * advantage, ratio.clamp(1 - clip_low, high) * advantage)
            if loss == "cispo":
                terms = -ratio.clamp(max=high).detach() * advantage * now
            terms = terms + beta * ((first - now).exp() - (first - now) - 1) * (now - before).exp()
            per_sample.append(terms * weight(group["prompt_ids"], ids, before) if weight else terms)
    zero, samples = 0 * sum(parameter.sum() for parameter in model.parameters()), GROUP * len(groups)
    if loss in ("grpo", "gspo"):
        return zero + sum(terms.mean() for terms in per_sample) / samples
    count = samples * NEW_TOKENS if loss == "dr_grpo" else max(sum(map(len, per_sample)), 1)
    return zero + sum(terms.sum() for terms in per_sample) / count


def train_by_formula(model, groups, batch, updates_per_batch=1, **options):
    """Each step's mean loss and gradient norm, on the samples that the run logged."""
    reference, state = copy.deepcopy(model), {}
    steps = [groups[start : start + batch] for start in range(0, len(groups), batch)]
    updates = iter([(step, update) for step in steps for update in range(updates_per_batch)])

    def loss_of(model, _):
        step, update = next(updates)
        state["old"] = state["old"] if update else copy.deepcopy(model)
        return step_loss(model, state["old"], reference, step, **options)

    history = train_reference(model, [None], epochs=len(steps) * updates_per_batch, loss_of=loss_of)
    return {key: torch.tensor(values).view(len(steps), -1).mean(1).tolist() for key, values in history.items()}
