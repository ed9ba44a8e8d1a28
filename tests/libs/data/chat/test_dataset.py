"""ChatData from files to steps."""

import csv
import gzip
import json
import logging
from collections import Counter

import pytest
import torch

from libs.data.batches import Batching
from libs.data.chat.dataset import ChatData, ChatOptions
from libs.data.chat.encoding import ChatEncoder
from libs.errors import UserError
from libs.kernels.attention.forest import ForestAttention
from tests.tiny_tokenizer import CHATML, VOCAB_SIZE, tiny_tokenizer


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))


def pairs(count, tag="q"):
    return [{"prompt": f"{tag}{at}" + "?" * (at % 7), "completion": f"a{at}" + "!" * (at % 5)} for at in range(count)]


def write(records, name="data.jsonl"):
    with open(name, "w") as file:
        file.writelines((record if isinstance(record, str) else json.dumps(record)) + "\n" for record in records)
    return name


def load(path, tokenizer=None, **options):
    return ChatData(ChatOptions(path, **{"seq_len": 128} | options), tokenizer or tiny_tokenizer())


def texts(examples):
    tokenizer = tiny_tokenizer()
    return [tokenizer.decode(branches[-1].ids) for branches in examples]


def test_packed_steps_give_the_loss_and_gradients_of_one_example_at_a_time():
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

    def attention(module, q, k, v, mask, attend, **_):
        return attend(*(x[0].transpose(0, 1) for x in (q, k, v)))[None], None

    AttentionInterface.register("test_forest", attention)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model, tokenizer = LlamaForCausalLM(config), tiny_tokenizer()
    records = [*pairs(7), pairs(1)[0], {"prompt": "q0", "completion": "a0 and more"}]
    expected, count = 0, 0
    for record in records:
        turns = [{"role": "user", "content": record["prompt"]}]
        start = len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])
        turns.append({"role": "assistant", "content": record["completion"]})
        ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1])
        logits = model(ids[None]).logits[0]
        expected += torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum")
        count += len(ids) - start
    expected_gradients = torch.autograd.grad(expected, list(model.parameters()))

    model.config._attn_implementation = "test_forest"
    for share, ranks, micro in [(True, 1, 9), (True, 3, 1), (False, 2, 1), (True, 12, 1)]:
        data, loss, passes = load(write(records), seq_len=48, share_prefixes=share), 0, set()
        for rank in range(ranks):
            batch = data.train.batches(Batching(9, micro, 48, rank=rank, ranks=ranks))[1]
            assert (batch.tokens, batch.examples) == (count, 9)
            passes.add(len(batch.micro_batches))
            for forest in (micro_batch["forest"] for micro_batch in batch.micro_batches):
                assert len(forest) <= micro * 48
                attend = ForestAttention(forest.segments, forest.position_ids.device)
                output = model(forest.input_ids[None], position_ids=forest.position_ids[None], attend=attend)
                log_probs = output.logits[0].log_softmax(-1)[forest.target_positions, forest.target_ids]
                loss -= (log_probs * forest.target_counts).sum()
        assert len(passes) == 1
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
        for got, wanted in zip(torch.autograd.grad(loss, list(model.parameters())), expected_gradients, strict=True):
            assert (got - wanted).norm() <= 1e-5 * wanted.norm()


def test_each_epoch_visits_every_example_once_in_a_new_order():
    train = load(write(pairs(21))).train
    batches = train.batches(Batching(8, 1, 128, seed=3))
    assert [batches[step].examples for step in range(1, 5)] == [8, 8, 5, 8] and len(batches) == 3
    first, second = ([at for step in steps for at in batches.indices(step)] for steps in ((1, 2, 3), (4, 5, 6)))
    assert sorted(first) == sorted(second) == list(range(21)) and first != second
    assert train.batches(Batching(8, 1, 128, shuffle=False)).indices(2) == list(range(8, 16))


def test_every_file_form_gives_the_same_examples():
    import pyarrow.parquet

    records = [*pairs(3), {"prompt": 'Line\u2028one, "two"\nthree', "completion": "é"}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    with open("windows.jsonl", "w", encoding="utf-16", newline="") as file:
        file.write("\r\n\r\n".join(lines))
    with gzip.open("array.json.gz", "wt", encoding="utf-8-sig") as file:
        json.dump(records, file, indent=2)
    with open("sheet.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "Completion"], *(r.values() for r in records)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "table.parquet")
    write(records[:2], "part-1.jsonl"), write(records[2:], "part-2.jsonl")
    expected = load(write(records)).train
    for path in ("windows.jsonl", "array.json.gz", "sheet.csv", "table.parquet", "part-*.jsonl"):
        train = load(path).train
        assert (texts(train), train.fingerprint) == (texts(expected), expected.fingerprint), path


def test_parquet_does_not_give_a_call_the_arguments_of_another():
    import pyarrow.parquet

    def record(arguments):
        call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Go"}, call]}

    records = [record({"a": 1}), record({"b": "x"}), record({"from": "me"}), record({"content": "Hi"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "table.parquet")
    from_table, from_lines = (load(path, chat_template="chatml") for path in ("table.parquet", write(records)))
    assert texts(from_table.train) == texts(from_lines.train)


def test_many_records_keep_their_order_across_workers():
    train = load(write(pairs(600))).train
    answers = [tiny_tokenizer().decode(train.prompt(at)[1]) for at in (0, 300, 599)]
    assert len(train) == 600 and answers == ["a0<|im_end|>", "a300<|im_end|>", "a599!!!!<|im_end|>"]


def test_bad_record_is_refused_with_its_line_or_skipped_and_counted(caplog):
    path = write([*pairs(2), {"messages": [{"role": "bot", "content": "x"}]}, *pairs(1)])
    with pytest.raises(UserError, match=r'data.jsonl:3: role "bot".*--skip_bad_records'):
        load(path)
    write([*pairs(2), {"messages": []}, "{broken", *pairs(1)])
    for _ in ("tokenized", "cached"):
        caplog.clear()
        assert len(load(path, skip_bad_records=True).train) == 3
        assert "Skipped 2 bad record(s)" in caplog.text


def test_special_tokens_in_text_and_masked_examples_are_counted(caplog):
    masked = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "mask": 1}]}
    assert len(load(write([*pairs(1), {"prompt": "<|im_end|>", "completion": ""}, masked])).train) == 2
    assert "1 example(s) spell a special token" in caplog.text and "data.jsonl:2" in caplog.text
    assert "1 example(s) have an empty question or answer" in caplog.text
    assert "1 example(s) have every assistant turn masked" in caplog.text


def test_overlong_examples_are_dropped_or_cut_and_counted(caplog):
    path = write([*pairs(1), {"prompt": "a", "completion": "z" * 99}, {"prompt": "z" * 99, "completion": "a"}])
    assert len(load(path, seq_len=50).train) == 1
    assert "2 dropped, 0 cut" in caplog.text
    cut, whole = load(path, seq_len=50, overlong="cut").train, load(path).train
    assert "1 dropped, 1 cut" in caplog.text
    assert len(cut) == 2 and cut[1][0].ids.tolist() == whole[1][0].ids[:50].tolist()


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([], {}, "it has no records"),
        (pairs(2), {"seq_len": 8}, "all 2 examples are longer than --seq_len 8"),
        (pairs(2), {"seq_len": 8, "overlong": "cut"}, "every answer starts past --seq_len 8"),
        ([{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}], {}, '"weight": 0'),
        ([{"x": 1}], {"skip_bad_records": True}, "no record is usable"),
        (pairs(2), {"val_set_size": 2}, "leaves none of the 2 examples"),
        (pairs(2), {"columns": {"system": "persona"}}, 'no record has the key "persona"'),
        (pairs(2), {"columns": {"query": "prompt"}}, '"query" is not one of'),
    ],
)
def test_unusable_data_is_refused_with_the_reason(records, options, cause):
    with pytest.raises(UserError, match=cause):
        load(write(records), **options)


def test_a_single_example_is_trained_and_no_share_of_it_is_held_out():
    data = load(write(pairs(1)), val_set_size=0.03)
    assert (len(data.train), len(data.dev or ())) == (1, 0)


def test_validation_is_split_off_before_mixing():
    mix = f"{write(pairs(40, 'big'), 'a.jsonl')}:1,{write(pairs(8, 'small'), 'b.jsonl')}:3"
    data = load(mix, val_set_size=12)
    train, dev = data.batches(Batching(36, 1, 128))
    everything, held_out = texts(data.train), texts(data.dev)
    drawn = [everything[at] for step in (1, 2, 3, 4) for at in train.indices(step)]
    assert len(set(held_out)) == dev[1].examples == 12 and not set(drawn) & set(held_out)
    assert Counter("small" in text for text in drawn) == {True: 108, False: 36}
    assert len(load(mix, val_set_size=0.25).dev) == 12 and load(mix).dev is None
    assert texts(load(mix, val_set_size=12, seed=1).dev) != held_out


def test_two_data_sets_mix_by_share_and_keep_their_own_weights():
    task = load(write(pairs(30, "task"), "task.jsonl"), random_concat_ratio=0.3).train.head(10)
    general = load(f"{write(pairs(5, 'big'), 'a.jsonl')}:3,{write(pairs(5, 'small'), 'b.jsonl')}:1").train
    mixed = task.mixed(general, 0.8)
    everything = texts(mixed)
    assert everything == texts(task) + texts(general) and len(task) == 10
    drawn = [everything[at] for at in mixed.batches(Batching(20, 1, 128)).indices(1)]
    assert [sum(tag in text for text in drawn) for tag in ("task", "big", "small")] == [4, 12, 4]


def test_dev_path_is_used_whole():
    data = load(write(pairs(5)), dev_path=write(pairs(3, "dev"), "dev.jsonl"))
    assert len(data.train) == 5 and ["dev" in text for text in texts(data.dev)] == [True] * 3


def test_chains_join_neighbours_without_their_start_token():
    path = write(pairs(200))
    plain = texts(load(path, chat_template="esft").train)
    chained = load(path, chat_template="esft", random_concat_ratio=0.3, seq_len=64).train
    start = "<|endoftext|>"
    assert all(text.startswith(start) and text.count(start) == 1 for text in texts(chained))
    assert "".join(texts(chained)).replace(start, "") == "".join(plain).replace(start, "")
    assert 130 < len(chained) < 170
    assert [len(branches[0].ids) for branches in chained] == chained.lengths.tolist()
    assert chained.lengths.max() <= 64


def test_a_step_holds_its_examples_as_they_are_read_one_by_one():
    tokenizer = tiny_tokenizer(chat_template=None, eos_token="<|im_end|>")
    files = f"{write(pairs(30), 'a.jsonl')},{write(pairs(20, 'b'), 'b.jsonl')}"
    examples = load(files, tokenizer, random_concat_ratio=0.5).train
    batches = examples.batches(Batching(25, 100, examples.seq_len))
    (micro_batch,) = batches[1].micro_batches
    forest, expected = micro_batch["forest"], [branch for index in batches.indices(1) for branch in examples[index]]
    found = [forest.input_ids[mask].tolist() for mask in forest.branch_mask()]
    assert len(examples) < 50 and sorted(found) == sorted(branch.ids.tolist() for branch in expected)
    assert batches[1].tokens == forest.target_counts.sum() == sum(branch.trained.sum() for branch in expected)


def test_chains_keep_a_start_token_that_opens_every_turn():
    path = write(pairs(2))
    chained = load(path, tiny_tokenizer(bos_token="<|im_start|>"), random_concat_ratio=1).train
    assert texts(chained) == ["".join(texts(load(path).train))]


def test_cache_is_keyed_by_data_tokenizer_and_template(monkeypatch):
    path = write(pairs(3))
    fingerprints = [load(path).train.fingerprint]
    with monkeypatch.context() as patch:
        patch.delattr(ChatEncoder, "encode")
        assert load(path, seq_len=100, seed=1).train.fingerprint == fingerprints[0]
    grown = tiny_tokenizer()
    grown.add_tokens(["q1"])
    for tokenizer in (grown, tiny_tokenizer(CHATML.replace("brief", "kind"))):
        fingerprints.append(load(path, tokenizer).train.fingerprint)
    fingerprints.append(load(write(pairs(3, "r"))).train.fingerprint)
    assert len(set(fingerprints)) == 4


def test_damaged_or_newer_cache_is_refused(tmp_path):
    load(path := write(pairs(3)))
    (tokens,) = tmp_path.glob("cache/chats/*/tokens.bin")
    tokens.write_bytes(tokens.read_bytes()[:-4])
    with pytest.raises(UserError, match="damaged"):
        load(path)
    tokens.with_name("report.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        load(path)


def test_log_says_how_many_tokens_sharing_saves(caplog):
    data = load(write(pairs(1) * 4))
    length = len(data.train[0][0].ids)
    with caplog.at_level(logging.INFO):
        data.batches(Batching(4, 1, 128))
    assert f"saves {3 * length} of {4 * length} tokens (75%)" in caplog.text


def test_stop_token_and_template_tokens_are_those_that_training_uses():
    chats = load(write(pairs(1)), tiny_tokenizer(eos_token="<|endoftext|>"))
    assert (chats.stop_token_ids, chats.template_token_ids) == ([2], [1, 2])
    with_tools = tiny_tokenizer()
    with_tools.add_tokens(["<tool_call>"])
    assert load(write(pairs(1)), with_tools, chat_template="chatml").template_token_ids == [1, 2]
    plain = load(write([{"text": "Words"}]), tiny_tokenizer(eos_token="<|endoftext|>"))
    assert (plain.stop_token_ids, plain.template_token_ids) == ([0], [])
