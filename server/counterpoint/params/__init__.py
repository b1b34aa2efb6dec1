"""Request parameters, declared once for HTTP bodies and the Python API."""
