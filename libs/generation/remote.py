"""A generator whose tokens come from a server: vLLM, or `ladle serve`. Token ids go in, and ids come out."""

import asyncio
import logging
import math
import os
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import httpx2

from libs.errors import UserError
from libs.generation.episodes.scheduler import start_loop
from libs.generation.sampling import Request, Token

logger = logging.getLogger(__name__)

_KEY = "VLLM_API_KEY"
_MOST_REQUESTS = 512
_LOAD, _UNLOAD = "load_lora_adapter", "unload_lora_adapter"
_LORA_ADVICE = (
    "Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least the "
    "adapter's rank. The server must see the run's folder, under the same path."
)
# What a request leaves out, vLLM takes from the model's generation_config.json.
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


class _TryAgain(Exception):
    """A failure that may pass."""


class RemoteGenerator:
    """What the scheduler of episodes needs of a `Generator`. A request is sent again after `seconds` with no answer."""

    def __init__(self, url: str, max_tokens: int, seconds: float) -> None:
        self.url, self.max_tokens, self.seconds, self.prefilled_tokens = url, max_tokens, seconds, 0
        self.patience = 0.0
        """For how many seconds after its first failure a request is tried again."""
        self.adapter = Path()
        """The folder of the adapter to sample from. Its name is also the adapter's name on the server."""
        self._key, self._quiet_until = os.environ.get(_KEY, "").strip(), 0.0
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{_KEY} has a character that cannot be sent in an HTTP header.")
        self._http = httpx2.AsyncClient(
            base_url=f"{url.rstrip('/').removesuffix('/v1')}/v1",
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # Prompts and the key go to `url`, and to no proxy.
        )
        self._loop, self._slots = start_loop("sampler"), asyncio.Semaphore(_MOST_REQUESTS)
        self._running: dict[Request, Future[Any]] = {}
        self._ended: SimpleQueue[Request] = SimpleQueue()

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return asyncio.run_coroutine_threadsafe(self._persist(route, body), self._loop).result()

    def load(self) -> None:
        self.call(_LOAD, self._adapter_body())

    def unload(self, prefix: str) -> None:
        """Unload the adapters whose names start with `prefix`."""
        for name in (card["id"] for card in self.call("models")["data"] if card["id"].startswith(prefix)):
            self.call(_UNLOAD, {"lora_name": name})

    def body_of(self, request: Request) -> dict[str, Any]:
        sampling, room = request.sampling, self.max_tokens - len(request.prompt)
        return _NO_PENALTIES | {
            **{"model": self.adapter.name, "prompt": list(map(int, request.prompt)), "seed": request.seed % 2**63},
            **{"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k},
            **{"max_tokens": min(sampling.max_new_tokens, room), "stop_token_ids": list(sampling.stop_ids)},
            **{"logprobs": request.top, "return_token_ids": True},
        }

    def submit(self, request: Request) -> None:
        work = self._persist("completions", self.body_of(request))
        self._running[request] = future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda _: self._ended.put(request))

    def cancel(self, request: Request) -> None:
        """This closes the request's connection, at which the server stops generating it."""
        if future := self._running.pop(request, None):
            future.cancel()

    def step(self) -> None:
        """Wait a moment for a request to end, and fill it in."""
        with suppress(Empty):
            if future := self._running.pop(request := self._ended.get(timeout=0.01), None):
                self.fill(request, future.result())

    def fill(self, request: Request, reply: Any) -> None:
        try:
            choice, details = reply["choices"][0], reply["usage"].get("prompt_tokens_details") or {}
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            request.tokens = [Token(int(token_id), float(log_prob), []) for token_id, log_prob in pairs]
            request.done, request.stopped = True, request.tokens[-1].id in request.sampling.stop_ids
        except (LookupError, TypeError, ValueError):
            raise self.error("did not give each token's id and log-probability. Use a newer vLLM.") from None
        self.prefilled_tokens += len(request.prompt) - (details.get("cached_tokens") or 0)

    def error(self, what: str) -> UserError:
        """A server may quote a request's headers, so the key is taken out."""
        return UserError(f"--sampler_url {self.url} {what.replace(self._key, '***') if self._key else what}")

    def close(self) -> None:
        async def wind_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._http.aclose()

        asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _adapter_body(self) -> dict[str, str]:
        return {"lora_name": self.adapter.name, "lora_path": str(self.adapter)}

    async def _persist(self, route: str, body: dict[str, Any] | None) -> Any:
        deadline, pause = math.inf, 0.1
        async with self._slots:
            while True:
                try:
                    return await self._ask(route, body)
                except (_TryAgain, httpx2.RequestError) as fault:
                    what = str(fault) if isinstance(fault, _TryAgain) else f"did not answer ({fault!r})."
                if (now := time.monotonic()) >= (deadline := min(deadline, now + self.patience)):
                    waited = f" Gave up after --sampler_timeout {self.patience:g}." if self.patience else ""
                    raise self.error(what + waited)
                if now >= self._quiet_until:
                    self._quiet_until = now + 60
                    logger.warning("%s Trying again.", self.error(what))
                await asyncio.sleep(pause := min(2 * pause, 5))

    async def _ask(self, route: str, body: dict[str, Any] | None) -> Any:
        response = await self._http.request("POST" if body else "GET", route, json=body, timeout=self.seconds)
        status, text = response.status_code, response.text
        # Another request may have loaded the adapter first, and a restart unloads every adapter.
        if route in (_LOAD, _UNLOAD) and (status == 200 or "already been loaded" in text):
            return None
        if status == 404 and route == _UNLOAD:
            return None
        if status == 404 and route == "completions":
            await self._ask(_LOAD, self._adapter_body())
            raise _TryAgain("had lost the adapter, as after a restart, and has loaded it again.")
        with suppress(ValueError, AttributeError):
            if status == 200 and ((reply := response.json()).get("choices") or reply.get("data")):
                if any(choice.get("finish_reason") == "abort" for choice in reply.get("choices", ())):
                    raise _TryAgain("gave up on an answer.")
                return reply
        advice = f"Set {_KEY} to the server's key." if status == 401 else _LORA_ADVICE * (route == _LOAD)
        what = f"answered /v1/{route} with {status}: {text.replace(self._key or '***', '***')[:500]} {advice}".strip()
        raise _TryAgain(what) if status >= 500 or status in (408, 429) else self.error(what)
