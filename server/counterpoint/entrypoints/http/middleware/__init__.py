"""Pure ASGI middleware. Starlette's `BaseHTTPMiddleware` would hide client disconnects."""
