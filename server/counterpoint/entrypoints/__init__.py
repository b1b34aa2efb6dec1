"""The entry points: the CLI, the HTTP server, the Python API and Ray Serve."""
