# docker build -t counterpoint:0.1.0-cpu .
# docker build -t counterpoint:0.1.0-cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.15-slim-trixie AS base

# Numba's threads need libgomp.
FROM base AS cpu
ENV PACKAGES="libgomp1"
ENV UV_TORCH_BACKEND=cpu

# torch's default wheels include the CUDA libraries. Triton compiles its launcher at run time.
FROM base AS cuda
ENV PACKAGES="libgomp1 gcc libc6-dev"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# hadolint ignore=DL3006
FROM ${VARIANT} AS build
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/venv
RUN python -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv==0.14.1
WORKDIR /src
# Install dependencies first, so that a code change does not invalidate their layer.
COPY pyproject.toml ./
RUN python -m venv /opt/venv && /opt/uv/bin/uv pip install -r pyproject.toml
COPY README.md ./
COPY server server
RUN /opt/uv/bin/uv pip install --no-deps .

# hadolint ignore=DL3006
FROM ${VARIANT}
# Debian keeps only a package's newest version, so a pin would break at each security fix.
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && apt-get install -y --no-install-recommends ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --create-home counterpoint
COPY --from=build /opt/venv /opt/venv
# Models and compiled kernels are cached under the home directory.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    COUNTERPOINT_HOST=0.0.0.0 \
    COUNTERPOINT_PORT=8000
USER 10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['COUNTERPOINT_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["counterpoint"]
CMD ["serve"]
