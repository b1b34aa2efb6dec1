"""`counterpoint serve`: bind the port, load the models, and serve until SIGINT or SIGTERM."""

import json
import logging
import signal
import sys
from contextlib import suppress

from counterpoint.config import ServeSettings

logger = logging.getLogger(__name__)


def run_command(arguments: list[str]) -> None:
    settings = ServeSettings.from_command_line("serve", arguments)
    # uvicorn re-raises SIGTERM after a graceful shutdown. Exit with status 0, not 128 + SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    # Imports are deferred, so that neither --help nor a port conflict waits for torch.
    from counterpoint.entrypoints.http import server
    from counterpoint.entrypoints.http.open_files import raise_open_file_limit
    from counterpoint.entrypoints.logs import configure_logging

    configure_logging(settings.log_format, settings.log_level)
    raise_open_file_limit()
    with server.create_listener(settings.host, settings.port) as listener:
        url = server.get_url(listener)
        logger.info("Starting on %s", url)
        with server.run_in_background(server.create_placeholder_server(), listener):
            from counterpoint.engine.gc_utils import freeze_gc_heap
            from counterpoint.frontend.async_llm import AsyncLLM

            llm = AsyncLLM.from_settings(settings, redirect_logs=settings.log_format == "json")
            # Imported last, because the engine process must start before torch is imported.
            from counterpoint.entrypoints.http.app import create_app

            app = create_app(llm, settings.http_config)
        freeze_gc_heap()
        if settings.log_format == "json":
            logger.info("Serving %(model)s at %(url)s", {"model": llm.model.name, "url": url})
        else:
            supports_chat = llm.model.chat_template is not None
            banner = _format_banner(llm.model.name, url, supports_chat, bool(settings.api_key))
            print(banner, flush=True)
        with suppress(KeyboardInterrupt):
            server.DrainingServer(app, settings.drain_timeout).run([listener])


def _format_banner(model_name: str, url: str, supports_chat: bool, requires_api_key: bool) -> str:
    from counterpoint.entrypoints.http.openai import chat, completions

    path = chat.CHAT_PATH if supports_chat else completions.COMPLETIONS_PATH
    example_body = chat.EXAMPLE if supports_chat else completions.EXAMPLE
    header_flag = ' -H "Authorization: Bearer $KEY"' if requires_api_key else ""
    return (
        f"\nServing {model_name} at {url} (playground: {url}/). Try:\n\n"
        f"  curl {url}{path}{header_flag} -d '{json.dumps(example_body)}'\n"
    )
