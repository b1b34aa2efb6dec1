"""Process-wide settings for all tests."""

import os
import signal

# Triton reads this variable when it is first imported, and torch may import it, so set it early.
os.environ.setdefault("TRITON_INTERPRET", "1")  # `make test-gpu` sets it to 0

# A shell starts a background job with SIGINT ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
