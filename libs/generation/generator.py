"""The generator: requests enter at any time, and its cache outlives them."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from typing import Any

import numpy as np
import torch

from libs.errors import UserError
from libs.generation.batching.batch import Batch
from libs.generation.runner import Runner, max_positions
from libs.generation.sampling import MOST_TOP, Request, Token
from libs.generation.single import Single
from libs.generation.snapshot import is_sharded, spare_bytes, weight_bytes
from libs.parallel import Mesh
from libs.parallel.host import release_threads

_CPU_CACHE_BYTES = 4 * 2**30
# While the model trains, the generator keeps its memory and its graphs only if they take less than this share of a GPU.
_KEPT_SHARE = 1 / 16


class Generator:
    """Generates from a snapshot of `model`. If the model is sharded, all ranks must build it and `load` it together.

    `cache_bytes` limits the memory of the keys, values and recurrent states, which is taken as it is needed. The
    default is half of the GPU's free memory, or 4 GiB on a CPU. Requests that do not fit wait for others to finish.
    """

    def __init__(self, model: Any, mesh: Mesh | None = None, cache_bytes: int | None = None) -> None:
        self.model, self._mesh, self._cache_bytes = model, mesh, cache_bytes
        self.prefilled_tokens = 0
        """The tokens of prompts that have been computed, and not found in the cache."""
        self._waiting: deque[Request] = deque()
        self._runner: Any = None
        self._engine: Any = None
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(1, "generator")
        self._listeners: dict[Request, asyncio.Event] = {}
        self._driver: asyncio.Task[None] | None = None
        self.load()

    def load(self) -> None:
        """Take the model's present weights. Requests in flight continue on them."""
        model = self.model
        if too_large_to_gather(model, self._mesh):
            raise UserError(
                f"Generating gathers the whole model on every rank, and its {weight_bytes(model) / 2**30:.1f} GiB do "
                "not fit beside the training state. Shard the training over more GPUs, or generate after the run."
            )
        with self._lock:
            runner = Runner(model)
            if self._engine is not None:
                if runner.captures and self._runner.take_weights(runner):
                    runner = self._runner
                self._engine.clear()
            mixers = getattr(model, "mixers", ())  # One that does not continue keeps no state that can be stored.
            if getattr(model, "path", None) == "stock" or not all(mixer.continues for mixer in mixers):
                self._engine = Single(runner.model, self._waiting)
            elif self._engine is not None:
                self._engine.runner = runner
            else:
                half = spare_bytes(runner.device) // 2
                default = half if runner.device.type == "cuda" else min(half, _CPU_CACHE_BYTES)
                self._engine = Batch(runner, self._waiting, default if self._cache_bytes is None else self._cache_bytes)
            self._runner, self._is_current = runner, True
        release_threads()  # This may be a thread that only loads.

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """For a training loop: `load`, and then free the memory, unless it is little and keeps CUDA graphs."""
        self.load()
        try:
            yield
        finally:
            self._is_current, keeps = False, self._runner.captures and isinstance(self._engine, Batch)
            if keeps:
                cache, total = self._engine.cache, torch.cuda.get_device_properties(self._runner.device).total_memory
                size = cache.slots * cache.token_bytes + cache.rows * cache.state_bytes
                keeps = size + sum(x.nbytes for x in self._runner.copies) <= _KEPT_SHARE * total
            with self._lock:
                self._end_all(UserError("A request was still running at the end of `with generator.loaded()`."))
                if not keeps:
                    self._runner = self._engine = None

    def clear(self) -> None:
        """Empty the cache."""
        with self._lock:
            self._engine.clear()

    @property
    def max_tokens(self) -> int:
        """The most tokens that a prompt and its answer can have together. The last needs no position and no slot."""
        return 1 + min(self._runner.positions or self._engine.capacity, self._engine.capacity)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or (self._engine and self._engine.running))

    def check(self, request: Request) -> None:
        """Raises a `UserError` if `request` cannot be answered."""
        if not self._is_current:
            raise UserError("The weights may have changed since this generator took them. Call its load() first.")
        check_request(request, self.model)
        if (length := len(request.prompt)) > (most := self.max_tokens - 1):
            raise UserError(f"Prompt {request.index} has {length:,} tokens, and the cache holds {most:,}.")

    def submit(self, request: Request) -> None:
        self.check(request)
        request.prompt = np.array(request.prompt, np.int64)
        request.left = min(request.sampling.max_new_tokens, self.max_tokens - len(request.prompt))
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """End `request`. The next step frees its place."""
        request.done = True
        if request in self._listeners:
            self._listeners[request].set()

    def step(self) -> list[Request]:
        """Do the next piece of work, and return the requests that got tokens. An error ends every request."""
        with self._lock:
            if not self.busy:
                return []
            try:
                return self._engine.step()
            except BaseException as error:
                self._end_all(error)
                raise
            finally:
                self.prefilled_tokens += self._engine.prefilled
                self._engine.prefilled = 0

    def run(self, requests: Iterable[Request], every_token: bool = False) -> Iterator[Request]:
        """Yield each request when it ends, or with `every_token` whenever it has got tokens.

        No answer is cut off for lack of memory: the default budget grows to hold the longest sequence.
        """
        # Prompts that start alike then run at the same time, while their prefix is in the cache.
        pending = dict.fromkeys(sorted(requests, key=lambda request: np.asarray(request.prompt, ">i8").tobytes()))
        try:
            for request in pending:
                self._make_room(len(request.prompt) + request.sampling.max_new_tokens - 1)
                self.submit(request)
            while pending:
                for request in [each for each in (self.step() if self.busy else pending) if each in pending]:
                    if request.error:
                        raise request.error
                    if request.done:
                        del pending[request]
                    if request.done or every_token:
                        yield request
        finally:
            for request in pending:
                self.cancel(request)
        self._engine.finish()

    async def stream(self, request: Request) -> AsyncGenerator[list[Token]]:
        """Yield the new tokens as they come. Closing the stream cancels the request."""
        self.submit(request)
        changed = self._listeners[request] = asyncio.Event()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        sent, done = 0, False
        try:
            while not done:
                await changed.wait()
                changed.clear()
                done, new = request.done, request.tokens[sent:]  # In this order, since the next step is running.
                sent += len(new)
                if new:
                    yield new
            if request.error:
                raise request.error
        finally:
            del self._listeners[request]
            self.cancel(request)

    async def finish(self, request: Request) -> Request:
        """Wait for the whole answer. Cancelling the task cancels the request."""
        async with aclosing(self.stream(request)) as stream:
            async for _ in stream:
                pass
        return request

    async def _drive(self) -> None:
        """Step in another thread while there is work, so that the event loop stays free."""
        release_threads()
        try:
            while self.busy:
                advanced = await asyncio.wrap_future(self._worker.submit(self._step_on_device))
                for request in self._listeners.keys() & advanced:
                    self._listeners[request].set()
        except Exception as error:
            with self._lock:
                self._end_all(error)
        finally:
            for changed in self._listeners.values():  # An error, or another caller's steps, may have ended them.
                changed.set()
            self._worker.submit(release_threads)

    def _step_on_device(self) -> list[Request]:
        if (device := self.model.kernels.device).type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on the first GPU.
        return self.step()

    def _end_all(self, error: BaseException) -> None:
        """Empty the cache, and end every request with `error`. The caller holds the lock."""
        if self._engine is not None:
            self._engine.clear()
        while self._waiting:
            if not (request := self._waiting.popleft()).done:
                request.error, request.done = error, True  # In this order, since a stream may be looking.

    def _make_room(self, tokens: int) -> None:
        if self._is_current and (tokens := min(tokens, self._runner.positions or tokens)) > self._engine.capacity:
            if self._cache_bytes is not None and isinstance(self._engine, Batch):
                raise UserError(
                    f"A cache of {self._cache_bytes:,} bytes cannot hold one sequence: it has room for "
                    f"{self._engine.capacity:,} tokens, and not {tokens:,}. Give a larger cache_bytes, shorter prompts "
                    "or fewer max_new_tokens."
                )
            self._engine.capacity = tokens


def check_request(request: Request, model: Any) -> None:
    ids, name, positions = np.asarray(request.prompt), f"Prompt {request.index}", max_positions(model)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise UserError(f"{name} must be a list of at least one token id.")
    if positions and len(ids) > positions:
        raise UserError(f"{name} has {len(ids):,} tokens, and the model only {positions:,} positions.")
    if ids.min() < 0 and (vision := getattr(model, "vision", None)):
        vision.images.spans(ids)  # It refuses an image that it does not know, or that is not whole.
        if ids[-1] < 0 or request.echo:
            raise UserError(f"{name} has an image, so it cannot be scored, and must end with text.")
        if model.path != "stock":
            vision.require_packed()
        ids = ids[ids >= 0]
    if len(unknown := ids[(ids < 0) | (ids >= (vocabulary := model.config.vocab_size))]):
        raise UserError(
            f"{name} has the token id {unknown[0]}, and the model's ids end at {vocabulary - 1}. Use the tokenizer "
            "that the model was trained with."
        )
    if not 0 <= request.top <= MOST_TOP:
        raise UserError(f"top is {request.top}, and must be from 0 to {MOST_TOP}.")
    if request.left or request.done:
        raise UserError(f"{name} has been submitted before. Make a new Request.")


def too_large_to_gather(model: Any, mesh: Mesh | None) -> bool:
    if mesh is None or not is_sharded(model):
        return False
    return any(mesh.gather(weight_bytes(model) > 0.8 * spare_bytes(model.kernels.device)))
