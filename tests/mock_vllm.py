"""A stand-in for vLLM 0.36 on a free loopback port. Its statuses, messages and defaults follow vLLM's source.

It samples with plain transformers, from a model that the adapter is merged into.
"""

import copy
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.tiny_models import load_reference


def refusal(status, kind, message):
    return status, {"error": {"message": message, "type": kind, "param": None, "code": status}}


ENGINE_DEAD = refusal(500, "InternalServerError", "The server had an error while processing your request.")
ABORTED = 200, {"choices": [{"finish_reason": "abort", "token_ids": [], "logprobs": None}], "usage": {}}


class MockVllm(ThreadingHTTPServer):
    """`fault(body)` may answer a completion in the model's place: a status and a body, "drop" or "hang"."""

    request_queue_size = 512
    mode, key, max_model_len, max_lora_rank = "raw_logprobs", None, 4096, 16
    allows_adapters = sees_files = gives_ids = True
    logit_scale = 1.0
    """Stands for the rounding of another engine."""

    def __init__(self, base, **options):
        super().__init__(("127.0.0.1", 0), _Handler)
        vars(self).update({"fault": lambda body: None} | options)
        self.url, self.base, self.lock = f"http://127.0.0.1:{self.server_port}", load_reference(base), threading.Lock()
        self.adapters, self.received, self.samples = {}, [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        if path == "/v1/models":
            cards = [{"id": name, "parent": "base"} for name in self.adapters]
            return 200, {"data": [{"id": "base", "max_model_len": self.max_model_len}, *cards]}
        if path == "/v1/completions":
            return self.fault(body) or self._complete(body)
        if not self.allows_adapters:
            return 404, {"detail": "Not Found"}
        name = body["lora_name"]
        if path == "/v1/load_lora_adapter":
            return self._load(name, Path(body["lora_path"]))
        if not self.adapters.pop(name, None):
            return refusal(404, "NotFoundError", f"The lora adapter '{name}' cannot be found.")
        return 200, f"Success: LoRA adapter '{name}' removed successfully."

    def _load(self, name, folder):
        if name in self.adapters:
            return refusal(400, "InvalidUserInput", f"The lora adapter '{name}' has already been loaded.")
        if not (self.sees_files and folder.is_dir()):
            return refusal(404, "NotFoundError", f"Loading lora {name} failed: No adapter found for {folder}")
        config = json.loads((folder / "adapter_config.json").read_text())
        if config["r"] > self.max_lora_rank:
            message = f"LoRA rank {config['r']} is greater than max_lora_rank {self.max_lora_rank}."
            return refusal(500, "InternalServerError", message)
        tensors = {key: value.clone() for key, value in load_file(folder / "adapter_model.safetensors").items()}
        model = self.adapters[name] = copy.deepcopy(self.base)
        for key in (key for key in tensors if ".lora_A." in key):
            change = tensors[key.replace("lora_A", "lora_B")] @ tensors[key] * config["lora_alpha"] / config["r"]
            model.get_parameter(key.removeprefix("base_model.model.").replace(".lora_A", "")).data += change
        self.received.append((name, tensors))
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    @torch.no_grad()
    def _complete(self, body):
        if not (model := self.adapters.get(body["model"])):
            return refusal(404, "NotFoundError", f"The model `{body['model']}` does not exist. Valid aliases: base.")
        # Left out, these would come from the model's generation_config.json.
        assert [body[name] for name in ("top_k", "min_p", "repetition_penalty")] == [0, 0, 1]
        assert 0 <= body["seed"] < 2**63 and body["logprobs"] is not None
        ids, values, tops, generator = [], [], [], torch.Generator().manual_seed(body["seed"])
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in body["stop_token_ids"]):
            logits = model(torch.tensor([body["prompt"] + ids])).logits[0, -1] * self.logit_scale
            processed = logits / (body["temperature"] or 1)
            if body["top_p"] < 1:
                probs, order = processed.softmax(0).sort(descending=True)
                processed[order[probs.cumsum(0) - probs >= body["top_p"]]] = -torch.inf
            drawn = processed.softmax(0).multinomial(1, generator=generator) if body["temperature"] else logits.argmax()
            reported = processed if self.mode.startswith("processed") else logits
            reported = reported if self.mode.endswith("logits") else reported.log_softmax(0)
            ids.append(int(drawn))
            values.append(float(reported[ids[-1]]))
            tops.append({"drawn": values[-1]} | ({"first": float(reported.max())} if body["logprobs"] else {}))
        self.samples.append((body, ids))
        choice = {"finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length"}
        choice["token_ids"] = ids if self.gives_ids and body.get("return_token_ids") else None
        choice["logprobs"] = {"token_logprobs": values, "top_logprobs": tops}
        return 200, {"choices": [choice], "usage": {"prompt_tokens_details": None}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        is_allowed = not server.key or self.headers.get("authorization") == f"Bearer {server.key}"
        with server.lock:
            result = server.answer(self.path, body) if is_allowed else (401, {"error": "Unauthorized"})
        if isinstance(result, str):
            if result == "hang":
                self.rfile.read(1)  # Until the client gives up.
            return
        status, content = result
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
