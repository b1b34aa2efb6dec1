"""The public import path of the Ray Serve application, `counterpoint.cluster:build`."""

from counterpoint.entrypoints.ray_serve import build_application as build

__all__ = ["build"]
