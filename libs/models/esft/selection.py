"""The expert config, which says what trains, and the scores that decide it, in the ESFT authors' formats."""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, StrictBool

from libs.data import RecordError, plain_keys, read_json
from libs.errors import UserError

ScoreFunction = Literal["token", "gate"]
# Ids are parsed from their text, so that 8.0 and "8" are accepted and true is not.
_Id = Annotated[NonNegativeInt, BeforeValidator(str)]
_Score = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Table = dict[NonNegativeInt, Annotated[dict[NonNegativeInt, _Score], Field(min_length=1)]]


class _JsonFile(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)
    example: ClassVar[str]

    @classmethod
    def read(cls, path: str | Path) -> Self:
        document = read_json(Path(path).expanduser())
        try:
            return cls.model_validate(plain_keys(document) if isinstance(document, dict) else document)
        except RecordError as error:
            raise UserError(f"{path}: {error}. Keep one.") from None
        except pydantic.ValidationError as faults:
            fault = faults.errors()[0]
        where = " > ".join(str(part) for part in fault["loc"] if part != "[key]") or "the top level"
        cause = "it should be an object" if fault["type"] == "model_type" else fault["msg"].lower()
        raise UserError(f"{path}: at {where}: {cause}. The form is {cls.example}")

    def write(self, path: str | Path) -> None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(self.as_json()) + "\n", encoding="utf-8")

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class ExpertConfig(_JsonFile):
    """Which experts train, and whether the rest of the model does."""

    example = '{"experts": {"1": [8, 26]}, "shared_experts": false, "non_expert_modules": false}'
    experts: dict[NonNegativeInt, list[_Id]]
    """The ids of the routed experts that train, by layer index. In a layer that is left out, no expert trains."""
    shared_experts: StrictBool = False
    non_expert_modules: StrictBool = False
    """Everything that is neither a routed nor a shared expert, the routers included."""

    def check(self, layers: Mapping[int, int], has_shared_experts: bool, source: str) -> None:
        """Refuse a config that does not fit the model. `layers` has the number of experts in each MoE layer."""
        for layer, ids in self.experts.items():
            if layer not in layers:
                raise UserError(
                    f"{source} names layer {layer}, but the model has experts in layers {_listed(list(layers))} only."
                )
            for expert in ids:
                if expert >= layers[layer]:
                    raise UserError(
                        f"{source} names expert {expert} of layer {layer}, which has experts 0 to {layers[layer] - 1}."
                    )
                if ids.count(expert) > 1:
                    raise UserError(f"{source} names expert {expert} of layer {layer} twice. Keep one.")
        if self.shared_experts and not has_shared_experts:
            raise UserError(f"{source} trains the shared experts, but the model has none. Turn that off.")
        if not (any(self.experts.values()) or self.shared_experts or self.non_expert_modules):
            raise UserError(f"{source} selects nothing to train. Name an expert, or let the scores choose some.")

    def at_random(self, layers: Mapping[int, int], seed: int) -> "ExpertConfig":
        """A config with the same number of experts in each layer, drawn at random."""
        drawn = {
            layer: random.Random(f"{seed} {layer}").sample(range(layers[layer]), len(ids))
            for layer, ids in self.experts.items()
        }
        return self.model_copy(update={"experts": drawn})


class ExpertScores(_JsonFile):
    """How much a task uses each expert, by layer and then by expert."""

    example = '{"token_scores": {"1": {"0": 0.0101, "1": 0.0119}}, "gate_scores": {...}}'
    token_scores: _Table = {}
    """The expert's share of the layer's routing choices."""
    gate_scores: _Table = {}
    """The sum of the expert's gate weights, divided by the number of tokens."""

    @classmethod
    def even(cls, layers: Mapping[int, int]) -> Self:
        """The scores of a router that has no preference."""
        table = {layer: dict.fromkeys(range(count), 1 / count) for layer, count in layers.items()}
        return cls(token_scores=table, gate_scores=table)

    def table(self, function: ScoreFunction) -> dict[int, dict[int, float]]:
        table = self.token_scores if function == "token" else self.gate_scores
        if not table:
            raise UserError(f'The scores have no "{function}_scores". The form is {self.example}')
        return table

    def select(self, function: ScoreFunction, top_p: float) -> ExpertConfig:
        """In each layer, select the best experts until their scores add up to `top_p`. Ties go to the lower id."""
        experts: dict[int, list[int]] = {}
        for layer, scores in self.table(function).items():
            experts[layer], total = [], 0.0
            for expert in sorted(scores, key=lambda expert: (-scores[expert], expert)):
                if total >= top_p:
                    break
                experts[layer].append(expert)
                total += scores[expert]
        return ExpertConfig(experts=experts)


def _listed(layers: list[int]) -> str:
    unbroken = len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if unbroken else ", ".join(map(str, layers))
