"""Exports in real servers. These need `ollama` and `llama-server` on the PATH, and llama.cpp's tree in LLAMA_CPP."""

import json
import shutil
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from libs.data import ChatTemplate
from libs.models import Pretrained, export_model
from libs.models.export.layout import sample_chat
from tests import tool_chats
from tests.launch import ROOT, run_script
from tests.servers import client_of, convert_to_gguf, ladle_serve, llama_server, ollama, post
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.slow

# Other conversations than those that the export checks itself on. See layout.py for the letters.
PLAIN, TOOLS, REASONING = ["u", "suauauau"], ["2suauprrtrau", "1utrcrcr"], ["suAuAu", "2uCrAuTrCr"]
TEMPLATES = {
    "chatml": PLAIN + TOOLS + REASONING,
    "qwen3": PLAIN + TOOLS + REASONING,
    "qwen2_5": PLAIN + TOOLS,
    **dict.fromkeys(["esft", "smollm2", "llama3_1", "gemma3", "phi3"], PLAIN),
}
MARKERS = ["<|eot_id|>", "<end_of_turn>", "<|end|>"]


def test_ollama_builds_the_prompts_of_the_jinja_template(tmp_path):
    extras = {"type": "array", "items": {"type": "string"}, "description": "What else."}
    city = {"type": "string", "enum": ["Oslo", "Köln"], "description": 'The "city".'}
    properties = {"nights": {"type": ["integer", "null"]}, "city": city, "a": {"anyOf": [city]}, "extras": extras}
    parameters = {"type": "object", "properties": properties, "required": ["nights", "city"]}
    booking = {"name": "book", "description": "Book a <room> & pay.", "parameters": parameters}
    with ollama(tmp_path) as (url, create):
        for name, samples in TEMPLATES.items():
            tokenizer = tiny_tokenizer()
            tokenizer.add_tokens(MARKERS, special_tokens=True)
            file = Path(trl.__file__).parent / f"chat_templates/{name}.jinja"
            template = ChatTemplate(tokenizer, name if name in ("chatml", "esft") else str(file))
            base = save_tiny_model(tmp_path / f"{name}-base", tokenizer=tokenizer, vocab_size=len(tokenizer))
            export_model(Pretrained(base), [], tmp_path / name)
            create(name, tmp_path / name)
            for sample in samples:
                messages, tools = sample_chat(sample, count(100))
                if tools:
                    tools.append({"type": "function", "function": booking})
                    call = next(message for message in messages if "tool_calls" in message)["tool_calls"][0]
                    call["function"] = {"name": "book", "arguments": {"nights": 2, "city": "Köln", "extras": [0.5]}}
                sent = [message | {"thinking": message.get("reasoning_content", "")} for message in messages]
                body = {"model": name, "messages": sent, "tools": tools, "stream": False, "_debug_render_only": True}
                found = post(f"{url}/api/chat", body | {"options": {"num_thread": 1}})["_debug_info"]
                assert found["rendered_template"] == template.render(messages, tools or None, True), (name, sample)


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    """SmolLM2-135M-Instruct, taught to call tools."""
    if not (shutil.which("ollama") and shutil.which("llama-server")):
        pytest.skip("needs ollama and llama-server on the PATH")
    folder = tmp_path_factory.mktemp("tools")
    data = tool_chats.write_training_data(folder / "data.jsonl")
    flags = [*tool_chats.TRAINING, "--data_path", data, "--output_dir", folder / "run"]
    run_script("recipes/sft_llama_fsdp/train.py", *flags).ok()
    shutil.rmtree(folder / "run/checkpoints")
    return folder / "run"


def test_a_model_that_calls_tools_gives_the_same_greedy_answers_in_four_programs(tool_model, tmp_path):
    chats = map(tool_chats.conversation, range(1000, 1004))  # None of these was trained on.
    records = [chat | {"messages": chat["messages"][:length]} for chat in chats for length in (2, 4)]
    (tmp_path / "gguf").mkdir()
    gguf = convert_to_gguf(tool_model, tmp_path / "gguf/model.gguf")

    (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ["--checkpoint", tool_model, "--data_path", tmp_path / "records.jsonl", "--max_new_tokens", 48]
    run_script("ladle/__main__.py", "generate", *flags, "--output_path", tmp_path / "answers.jsonl").ok()
    rows = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    texts = [row["completions"][0] for row in rows]
    assert [text.startswith("<tool_call>") for text in texts] == [True, False] * 4

    tokenizer = AutoTokenizer.from_pretrained(tool_model)
    with ExitStack() as stack:
        ollama_url, create = stack.enter_context(ollama(tmp_path))
        (gguf.parent / "Modelfile").write_text((tool_model / "Modelfile").read_text() + "PARAMETER num_thread 1\n")
        create("tuned", gguf.parent)
        urls = [stack.enter_context(ladle_serve(tool_model)), ollama_url, stack.enter_context(llama_server(gguf))]
        for url in urls:
            for record, text in zip(records, texts, strict=True):
                asked = {"messages": record["messages"][:-1], "tools": record["tools"]}
                found = client_of(url).chat.completions.create(model="tuned", temperature=0, max_tokens=48, **asked)
                message = found.choices[0].message
                written = (message.content or "") + "".join(
                    f'<tool_call>{{"name": "{call.function.name}", "arguments": '
                    f"{json.dumps(json.loads(call.function.arguments))}}}</tool_call>"
                    for call in message.tool_calls or ()
                )
                assert written == text and bool(message.tool_calls) == text.startswith("<tool_call>"), url
                prompt = tokenizer.apply_chat_template(asked["messages"], asked["tools"], add_generation_prompt=True)
                assert found.usage.prompt_tokens == len(prompt["input_ids"]), url


@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
def test_a_pretrained_export_continues_a_text_in_llama_cpp_as_in_transformers(architecture, tmp_path):
    flags = ["--train_path", ROOT / "LICENSE", "--tokenizer", "openai-community/gpt2", "--architecture", architecture]
    flags += ["--num_layers", 2, "--d_model", 64, "--num_heads", 2, "--seq_len", 16, "--global_batch_size", 4]
    flags += ["--train_steps", 30, "--learning_rate", 0.01, "--sample_tokens", 0, "--output_dir", tmp_path / "run"]
    run_script("recipes/pretrain_gpt/train.py", *flags).ok()
    run_script("recipes/pretrain_gpt/export.py", "--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "m").ok()
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path / "m"), 'Permission (the "Software") is'
    ids = tokenizer.encode(text)
    with llama_server(convert_to_gguf(tmp_path / "m", tmp_path / "model.gguf", "--outtype", "f32")) as url:
        assert post(f"{url}/tokenize", {"content": text, "add_special": True})["tokens"] == ids
        found = post(f"{url}/completion", {"prompt": text, "n_predict": 6, "temperature": 0, "n_probs": 1})
    steps = found["completion_probabilities"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    logits = model(torch.tensor([ids + [step["id"] for step in steps]])).logits[0, len(ids) - 1 : -1]
    best = logits.detach().log_softmax(-1).max(-1)
    assert len(steps) == 6 and [step["id"] for step in steps] == best.indices.tolist()
    assert [step["logprob"] for step in steps] == pytest.approx(best.values.tolist(), abs=0.02)  # Its cache is fp16.
