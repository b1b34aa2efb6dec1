"""The engine: its step, its loop, and its clients. It deals in token ids, not text."""
