"""Redirects the logs of the transformers library."""


def redirect_transformers_logs() -> None:
    """Propagate transformers' log records to the root logger, and disable its progress bars.

    Progress bars would put lines that are not valid JSON in a JSON log.
    """
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()
