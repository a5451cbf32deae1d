# Any Debian or Ubuntu base with Python 3.14 and its venv module.
ARG BASE=python:3.14-slim

FROM ${BASE} AS dependencies
# Where torch comes from: .../whl/cpu, .../whl/cu130 for CUDA, or empty for pip's own index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Only the list of dependencies is copied here, so a change to the source keeps this layer.
COPY pyproject.toml /tmp/
# An older pip rejects packages on PyTorch's index, over the spelling of their names.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --upgrade pip \
    && /opt/venv/bin/pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch>=2.11" torchvision \
    && python3 -c "import tomllib; print(*tomllib.load(open('/tmp/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /tmp/requirements.txt \
    && /opt/venv/bin/pip install --requirement /tmp/requirements.txt
# A CUDA build brings Triton, which compiles a launcher for our kernel: it needs cc and Python.h.
RUN if /opt/venv/bin/pip show --quiet triton 2>/dev/null; then \
        include=$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))") \
        && apt-get update -qq \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            gcc libc6-dev $([ -f "$include/Python.h" ] || echo python3-dev) \
        && rm -rf /var/lib/apt/lists/*; \
    fi

FROM ${BASE} AS package
COPY . /source
RUN python3 -m venv /tmp/venv \
    && /tmp/venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM dependencies
COPY --from=package /wheels /wheels
# The volumes are open to all, because the container runs as whoever owns the data.
RUN /opt/venv/bin/pip install --no-deps /wheels/*.whl \
    && mkdir -m 1777 /data /cache
# torch asks for the user's name, which a caller's --user does not have in /etc/passwd.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=pipeline HF_HOME=/cache
USER 1000:1000
WORKDIR /data
VOLUME ["/data", "/cache"]
ENTRYPOINT ["pipeline"]
CMD ["--help"]
