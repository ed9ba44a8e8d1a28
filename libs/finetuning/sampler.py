"""`--sampler_url`: keeps a server's LoRA adapter equal to the one that trains, and checks that it is the same model."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xxhash
from torch import Tensor

from libs.data import Branch, Group, MicroBatch, pack_groups
from libs.errors import UserError
from libs.finetuning.setup import Finetuning
from libs.generation import Request, Sampling
from libs.generation.ranks import failing_together
from libs.generation.remote import RemoteGenerator
from libs.models.lora import initial_value, write_adapter
from libs.training import Engine, Run

_PROBE = "Once upon a time, there was a"
_PROBE_SAMPLES, _PROBE_TOKENS = 8, 24
# The largest mean difference in log-probability that is put down to rounding, and to a trainer in NF4.
_MOST_GAP, _MOST_GAP_NF4 = 0.2, 0.6


class Server(RemoteGenerator):
    """Make the same calls on every rank. Entering checks all that needs no weights, and `follow` checks the rest."""

    def __init__(self, run: Run[Any], job: Finetuning, url: str, seconds: float, sampling: Sampling) -> None:
        self._run, self._job, self._sampling = run, job, sampling
        if job.source.new_tokens or (job.source.adapter and job.source.adapter.embedding_rows):
            raise UserError(
                "--sampler_url: vLLM rejects an adapter that holds whole embedding tables, as one with new tokens "
                "does. Start from a model that has the tokens, such as the result of `ladle export --merge`."
            )
        super().__init__(url, run.settings.seq_len, seconds)
        self._folder, self._updates = run.folder.resolve() / ".sampler", -1
        self._prefix = f"ladle-{xxhash.xxh3_64_hexdigest(bytes(self._folder))}-"
        self._prompt = job.source.tokenizer.encode(_PROBE)[-self.max_tokens // 2 :]

    def __enter__(self) -> Self:
        try:
            with failing_together(self._run.mesh):
                if self._run.mesh.is_main:
                    self._check_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.patience, self.seconds = 0, min(self.seconds, 5)
        if self._run.mesh.is_main:
            with suppress(UserError):
                self._withdraw()
            with suppress(OSError):
                self._folder.rmdir()
        self.close()

    def follow(self, engine: Engine) -> None:
        """Sample from `engine`'s adapter from now on. Refuses a server whose log-probabilities are not the model's."""
        self._engine, self.patience, run = engine, self.seconds, self._run
        with self.loaded(), failing_together(run.mesh) as groups:
            for sample in range(_PROBE_SAMPLES * run.mesh.is_main):
                request = Request(self._prompt, Sampling(_PROBE_TOKENS, temperature=1), sample=sample)
                self.fill(request, self.call("completions", self.body_of(request)))
                ids, values = np.array(self._prompt + request.ids), np.array([x.log_prob for x in request.tokens])
                groups.append(Group([Branch(ids, np.arange(len(ids)) >= len(self._prompt))], {"theirs": [values]}))

        def gap(model: Any, micro_batch: MicroBatch) -> float:
            return float((model(micro_batch["forest"], output="log_probs") - micro_batch["theirs"]).abs().sum())

        batch = pack_groups(groups, run.batching, run.settings.share_prefixes)
        mean = sum(run.mesh.gather(sum(engine.predict(batch, gap)))) / batch.tokens
        if not mean < (_MOST_GAP_NF4 if run.settings.quantize else _MOST_GAP):
            raise self.error(
                f"does not compute this run's model: a token's log-probability differs by {mean:.2f} on average. "
                f"Serve {self._job.source.base.name}, with a --logprobs-mode that does not give logits."
            )

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Send the adapter, if it has changed. Only the adapter is gathered, and only rank 0 keeps it."""
        if self._updates != self._engine.updates:
            self._updates, mesh = self._engine.updates, self._run.mesh
            weights = {name: value.detach().cpu() for name, value in self._engine.weights() if mesh.is_main}
            with failing_together(mesh) as sent:
                if mesh.is_main:
                    self._send(weights)
                    sent.append(self.adapter)
            [self.adapter] = sent
        yield

    def _send(self, weights: dict[str, Tensor]) -> None:
        """vLLM caches prefixes under the adapter's name, so no name is ever used for other weights."""
        self._withdraw()
        self.adapter, base = self._folder / f"{self._prefix}{secrets.token_hex(8)}", self._job.source.base
        self.adapter.mkdir(parents=True)
        stored = {base.names.whole(name): value for name, value in weights.items()}
        write_adapter(self._job.model, base.name, stored, self.adapter, bool(self._run.settings.quantize))
        self.load()

    def _withdraw(self) -> None:
        """Remove this run's adapters, including any that an earlier process left when it was killed."""
        for folder in self._folder.glob(f"{self._prefix}*"):
            shutil.rmtree(folder, ignore_errors=True)
        self.unload(self._prefix)

    def _check_server(self) -> None:
        if (length := self.call("models")["data"][0].get("max_model_len") or self.max_tokens) < self.max_tokens:
            raise self.error(f"takes {length:,} tokens. Raise its --max-model-len to --seq_len {self.max_tokens}.")
        trained = ((name, value) for name, value in self._job.model.named_parameters() if value.requires_grad)
        self._send({name: initial_value(name, value.shape, 0) for name, value in trained})

        def changes(**settings: float) -> bool:
            """Whether these settings change the log-probability that the server reports for the likeliest token."""
            plain, found = Sampling(1, temperature=2), []
            for sampling in (plain, replace(plain, **settings)):  # type: ignore[arg-type]
                request = Request(self._prompt, sampling, top=1)
                self.fill(request, reply := self.call("completions", self.body_of(request)))
                found.append(max(reply["choices"][0]["logprobs"]["top_logprobs"][0].values()))
            return abs(found[0] - found[1]) > _MOST_GAP

        # The loss needs them at the temperature and before top_p. vLLM applies either both or neither.
        if self._sampling.temperature != 1 and not changes(temperature=0.25):
            raise self.error(
                "reports log-probabilities from before --temperature. Start vLLM with --logprobs-mode "
                "processed_logprobs and train with --top_p 1, or train with --temperature 1."
            )
        if self._sampling.top_p < 1 and changes(top_p=0.01):
            raise self.error(
                "reports log-probabilities from after --top_p. Train with --top_p 1, or start vLLM with "
                "--logprobs-mode raw_logprobs and train with --temperature 1."
            )
