import json

import pytest

from libs.errors import UserError
from libs.models import ExpertConfig, ExpertScores

SCORES = ExpertScores(
    token_scores={1: {0: 0.125, 1: 0.5, 2: 0.125, 3: 0.25}, 10: {3: 0.25, 2: 0.25, 1: 0.25, 0: 0.25}},
    gate_scores={1: {0: 0.0625, 1: 0.03125, 2: 0.125, 3: 0.0}},
)


@pytest.mark.parametrize(
    ("function", "top_p", "experts"),
    [
        ("token", 0.5, {1: [1], 10: [0, 1]}),
        ("token", 0.51, {1: [1, 3], 10: [0, 1, 2]}),
        ("token", 0.8, {1: [1, 3, 0], 10: [0, 1, 2, 3]}),
        ("gate", 0.15, {1: [2, 0]}),
        ("gate", 0.9, {1: [2, 0, 1, 3]}),
    ],
)
def test_the_highest_scores_are_taken_until_top_p_is_reached_with_ties_to_the_lower_id(function, top_p, experts):
    assert SCORES.select(function, top_p).experts == experts


def test_random_experts_are_as_many_in_each_layer_and_follow_the_seed():
    config, layers = ExpertConfig(experts={1: [0, 1, 2], 2: [5]}), {1: 64, 2: 64}
    drawn = config.at_random(layers, seed=0)
    assert [len(set(ids)) for ids in drawn.experts.values()] == [3, 1]
    assert drawn == config.at_random(layers, seed=0) != config.at_random(layers, seed=1)


def test_files_are_written_in_the_authors_form_and_read_back(tmp_path):
    config = ExpertConfig(experts={1: [8, 2]}, shared_experts=True)
    config.write(tmp_path / "config.json"), SCORES.write(tmp_path / "scores.json")
    form = {"experts": {"1": [8, 2]}, "shared_experts": True, "non_expert_modules": False}
    assert json.loads((tmp_path / "config.json").read_text()) == form
    assert json.loads((tmp_path / "scores.json").read_text())["gate_scores"]["1"]["2"] == 0.125
    assert ExpertConfig.read(tmp_path / "config.json") == config
    assert ExpertScores.read(tmp_path / "scores.json") == SCORES


def test_a_config_may_have_keys_in_any_case_and_ids_as_a_spreadsheet_writes_them(tmp_path):
    (tmp_path / "config.json").write_text('{"Experts ": {"1": ["8", 2.0]}, "SHARED_EXPERTS": true}')
    assert ExpertConfig.read(tmp_path / "config.json") == ExpertConfig(experts={1: [8, 2]}, shared_experts=True)


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (ExpertConfig, [1], "the top level: it should be an object"),
        (ExpertConfig, {"shared_experts": True}, "at experts: field required"),
        (ExpertConfig, {"experts": {"1": [-1]}}, "at experts > 1 > 0"),
        (ExpertConfig, {"experts": {"1": [1.5]}}, "at experts > 1 > 0"),
        (ExpertConfig, {"experts": {"1": [True]}}, "at experts > 1 > 0"),
        (ExpertConfig, {"experts": {"1": [1]}, "Experts": {}}, "twice"),
        (ExpertConfig, {"experts": {"first": [1]}}, "at experts > first"),
        (ExpertConfig, {"experts": {}, "shared_expert": True}, "at shared_expert:"),
        (ExpertConfig, {"experts": {}, "shared_experts": "no"}, "at shared_experts:"),
        (ExpertScores, {"token_scores": {"1": {"0": "high"}}}, "at token_scores > 1 > 0"),
        (ExpertScores, {"token_scores": {"1": {}}}, "at token_scores > 1"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(kind, content, message, tmp_path):
    (tmp_path / "file.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"file.json.*{message}"):
        kind.read(tmp_path / "file.json")


def test_scores_of_the_other_kind_alone_are_refused():
    with pytest.raises(UserError, match='no "gate_scores"'):
        ExpertScores(token_scores=SCORES.token_scores).select("gate", 0.1)
