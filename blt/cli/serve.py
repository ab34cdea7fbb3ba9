"""`blt serve`: a model behind OpenAI's API."""

import gc
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys
from blt.config.schema import parse
from blt.errors import BLTError, require, require_positive
from blt.generation.engine import Engine
from blt.serving.bodies import Limits
from blt.serving.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ModelKeys):
    host: str
    port: int
    name: str
    api_key: str | None
    rows: int
    cuda_graphs: bool
    compile: bool
    limits: Limits

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rows")
        require(0 <= self.port < 2**16, f"port must be 0 to 65535, not {self.port}")
        require(self.api_key != "", "api_key is empty. Leave it out to serve without one.")


def main(arguments: Sequence[str]) -> None:
    config = parse(
        ServeConfig, single_request("serve", arguments, verbatim=("api_key", "host", "name")).values
    )
    require(
        find_spec("fastapi") and find_spec("uvicorn"),
        'Serving needs an extra: pip install "byte-latent-transformer[serve]"',
    )
    from blt.serving.app import Service
    from blt.serving.server import Server

    api_key = config.api_key or os.environ.get("BLT_API_KEY")
    with _listening(config.host, config.port) as listener:
        lm = config.load(config.model_name())
        engine = Engine(lm, config.rows, cuda_graphs=config.cuda_graphs, compile=config.compile)
        service = Service(Worker(engine, lm.patcher), config.name, config.limits, api_key)
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            log.warning("Warning: anyone who can reach this machine can use the model. Set BLT_API_KEY.")
        log.info(
            f"Serving {config.name!r} at http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        )
        gc.freeze()  # A large body sets off full collections, each of which would walk all of torch.
        Server(service).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    """Before the model is read, so that a port in use is refused at once."""
    require(host, "host is empty. To serve on every interface, say host=0.0.0.0.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise BLTError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit this. Without it, each piece of a stream can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
