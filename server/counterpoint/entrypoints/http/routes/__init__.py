"""The FastAPI routers. They adapt HTTP to `AsyncLLM`, and hold no generation logic."""
