"""Serve a model over OpenAI's API: /v1/models, /v1/completions and /v1/chat/completions.

It is for trying a model and for training agents. For production, export the model to vLLM, llama.cpp or Ollama.
"""

import ipaddress
import logging
import os
import signal
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from ladle.exporting import opened
from libs.data import ChatTemplate
from libs.errors import UserError
from libs.finetuning import ModelSource, sampling_for
from libs.finetuning.answering.flags import ModelFlags
from libs.finetuning.positions import max_positions
from libs.generation import Generator
from libs.generation.api.endpoint import Endpoint
from libs.models.lora import Adapter
from libs.parallel import choose_device

logger = logging.getLogger(__name__)

_MOST_POSITIONS = 2**17  # For a model whose config sets no limit.
# oneDNN, and torch in front of it, each keep a CPU kernel for the last 1,024 shapes, which is about 800 MiB. A server
# sees new shapes for ever, but reuses few: about 50 in a prefill, and 5 for each number of rows in a decode step.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192", "LRU_CACHE_CAPACITY": "192"}


class ServeFlags(ModelFlags):
    checkpoint: str  # Named again, so that --help starts with it.
    host: str = "127.0.0.1"
    """The address to listen on. Any address but loopback needs a key."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 picks a free one."""
    api_key: str | None = None
    """The key that clients must send. The default is the environment variable LADLE_API_KEY, which other users of
    the machine cannot see."""
    adapter_dir: str | None = None
    """Let clients load the LoRA adapters under this folder, with /v1/load_lora_adapter."""
    cache_gib: PositiveFloat | None = None
    """The most memory for keys and values, for the model and for each loaded adapter. The default is half of the GPU's
    free memory, or 4 GiB on a CPU."""


def run_serve(flags: ServeFlags) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("ladle serve needs FastAPI and uvicorn. Install them with: pip install fastapi uvicorn")
    import uvicorn

    from ladle.serving.app import build_app

    key = os.environ.get("LADLE_API_KEY") if flags.api_key is None else flags.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise UserError("The API key is empty, or has a space or a character that is not ASCII. Choose another.")
    adapters = Path(flags.adapter_dir).expanduser().resolve() if flags.adapter_dir else None
    if adapters and not adapters.is_dir():
        raise UserError(f"--adapter_dir {flags.adapter_dir} is not a folder.")
    os.environ.update(_KERNEL_CACHES | os.environ)  # They are read at the first matmul.
    device = choose_device(flags.device)

    def endpoint_of(name: str, source: ModelSource) -> Endpoint:
        source.read_images_with(flags)
        template = ChatTemplate(source.tokenizer, flags.chat_template) if flags.chat_template else source.template
        model = source.load(flags.kernels_on(device), flags.dtype_on(device))
        generator = Generator(model, cache_bytes=int(flags.cache_gib * 2**30) if flags.cache_gib else None)
        positions = max_positions(source.base) or _MOST_POSITIONS
        return Endpoint(name, generator, template, sampling_for(source, template, 1), positions)

    def load_adapter(name: str, path: str) -> Endpoint:
        assert adapters
        folder = Path(os.path.realpath(adapters / path))
        if not (folder.is_relative_to(adapters) and Adapter.is_in(folder)):
            raise UserError("lora_path is not a LoRA adapter's folder under the server's --adapter_dir.")
        return endpoint_of(name, ModelSource.open(folder, source.base.name, flags.trust_remote_code))

    # The port is taken first, so that a busy one is reported before the model has loaded.
    with (
        _listen(flags.host, flags.port, has_key=bool(key)) as listener,
        opened(flags.checkpoint, flags.base_model, flags.trust_remote_code) as source,
    ):
        if adapters and (source.lora or source.checkpoint or source.experts):
            raise UserError("--adapter_dir needs a whole model as --checkpoint: the one that the adapters belong on.")
        app = build_app(endpoint_of(flags.checkpoint, source), key, load_adapter if adapters else None)
        host, port = listener.getsockname()[:2]
        logger.info("Serving %s at http://%s:%d/v1", flags.checkpoint, f"[{host}]" if ":" in host else host, port)
        config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn passes a signal on once it has stopped.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has both.
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(f"--host {host} lets other machines connect, so it needs --api_key or LADLE_API_KEY.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on --host {host} --port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each response may wait for 40 ms.
    return listener
