"""The log formats: plain text, and JSON for log collectors."""

import json
import logging
from datetime import UTC, datetime

from counterpoint.entrypoints.http.middleware.request_logging import request_id


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.message}"
        return f"{line} ({request_id.get()})" if request_id.get() else line


class JsonFormatter(logging.Formatter):
    """Writes one object per line. The named arguments of a message become its fields."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = dict(record.args) if isinstance(record.args, dict) else {}
        entry |= {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request_id.get():
            entry["request_id"] = request_id.get()
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:  # from the engine process
            entry["exception"] = record.exc_text
        return json.dumps(entry, default=str)


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("counterpoint").setLevel(level.upper())
