import logging
import os
import socket
import time
from collections.abc import Callable

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import StrPath
from ggufsmith.defaults import HOST, PORT
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.serving.engine import Engine
from ggufsmith.source import open_source

log = logging.getLogger(__name__)


def serve(
    model: StrPath,
    *,
    host: str = HOST,
    port: int = PORT,
    api_key: str | None = None,
    context: int | None = None,
    on_ready: Callable[[str], object] = len,
    adapter_base: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> None:
    """Serve until interrupted. `on_ready` gets the address, which matters with port 0: any free one.

    Any host but loopback needs `api_key`, which defaults to GGUFSMITH_API_KEY.
    """
    try:
        import uvicorn

        from ggufsmith.serving.app import application, is_loopback
    except ImportError:
        raise InputError("the server needs more packages: install ggufsmith[serve]") from None
    if not (api_key := api_key or os.environ.get("GGUFSMITH_API_KEY")) and not is_loopback(host):
        raise InputError(f"{host or 'every address'} is not loopback, so it needs --api-key or GGUFSMITH_API_KEY")
    started = time.perf_counter()
    with use_machine(threads, device):
        engine = Engine(open_source(model, adapter_base), context, device, threads, started)
    try:
        with blame(f"{host}:{port}", OSError, OverflowError):
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        with listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            log.info("serving %s at %s", engine.name, address)
            on_ready(address)
            options = {"log_config": None, "access_log": False, "lifespan": "off", "timeout_graceful_shutdown": 1}
            uvicorn.Server(uvicorn.Config(application(engine, api_key), **options)).run([listener])  # type: ignore[arg-type]
    finally:
        engine.close()
