# From the project's root:
#   docker build -f deploy/Dockerfile --target daemon -t elastic-daemon .
#   docker build -f deploy/Dockerfile --target job -t elastic-job .

# This image has a compiler, for the kernel that speeds up snapshots.
FROM python:3.11-bookworm AS wheel
COPY pyproject.toml hatch_build.py README.md LICENSE /src/
COPY elastic /src/elastic
RUN pip wheel --no-deps --wheel-dir /wheel /src

FROM python:3.11-slim-bookworm AS base
# torch asks for its user's name.
RUN useradd --uid 10000 --create-home elastic
COPY --from=wheel /wheel /wheel

# For the daemon and its etcd. It has no framework.
FROM base AS daemon
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir /wheel/*.whl
USER 10000
ENTRYPOINT ["elastic-rendezvous"]

# Put your own script and libraries in place of the examples.
FROM base AS job
# torch.compile builds at run time: with gcc through Triton on a GPU, and with g++ on a CPU.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "$(echo /wheel/*.whl)[torch,examples,s3]"
COPY examples /home/elastic/examples
WORKDIR /home/elastic
USER 10000
# With no shell in between, which would keep SIGTERM to itself.
ENTRYPOINT ["elastic-run"]
