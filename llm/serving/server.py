"""Runs the application with uvicorn, and starts and stops the models' thread with it."""

import logging
import signal
import socket
import threading
from collections.abc import Sequence

import uvicorn

from llm.arguments.commands.serve import ServeArgument
from llm.errors import InputError, ScullerError
from llm.serving.app import PUBLIC_PATHS, build_app
from llm.serving.guard import Guard
from llm.serving.models import ServedModel
from llm.serving.worker import Worker

logger = logging.getLogger(__name__)

# How long a client has to read the error that ends its request.
_SHUTDOWN_SECONDS = 3


def listen(args: ServeArgument) -> socket.socket:
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        return socket.create_server((args.host, args.port), family=family)
    except (OSError, TypeError) as error:  # a name that cannot be encoded gives a TypeError
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"Cannot listen on {args.host:.60}, port {args.port}: {reason.partition(' (')[0]}. "
            "Choose another port or host."
        ) from None


class Server(uvicorn.Server):
    def __init__(
        self, models: Sequence[ServedModel], args: ServeArgument, listener: socket.socket
    ) -> None:
        self.models, self._listener = models, listener
        engines = list(dict.fromkeys(model.engine for model in models))
        self.worker = Worker(engines, sum(e.batch_size for e in engines) + args.max_waiting)
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            Guard(build_app(models, self.worker), args, PUBLIC_PATHS),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self) -> None:
        """Returns after Ctrl-C or SIGTERM, or once `should_exit` is set."""
        # After its shutdown, uvicorn raises the signal again, which would look like a failure.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            self.run([self._listener])
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.worker.has_failed:
            raise ScullerError("The model can no longer run. Start the server again.")

    async def on_tick(self, counter: int) -> bool:
        """Whether to shut down."""
        return await super().on_tick(counter) or self.worker.has_failed

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.start()
        await super().startup(sockets)
        logger.info(f"Serving {', '.join(model.name for model in self.models)}.")
        logger.info(f"Chat at {self.url}, or call the API at {self.url}/v1. Ctrl-C stops it.")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.worker.stop()
        await super().shutdown(sockets)
        logger.info("The server has stopped.")
