# From the project's root:
#   docker build -f deploy/Dockerfile --target daemon -t elastic-daemon .
#   docker build -f deploy/Dockerfile --target job -t elastic-job .

FROM python:3.11-slim-bookworm AS base
# torch asks for its user's name.
RUN useradd --uid 10000 --create-home elastic
COPY pyproject.toml README.md LICENSE /src/
COPY elastic /src/elastic

# For the daemon and its etcd. It has no framework.
FROM base AS daemon
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir /src
USER 10000
ENTRYPOINT ["elastic-rendezvous"]

# Put your own script and libraries in place of the examples.
FROM base AS job
RUN pip install --no-cache-dir "/src[torch,examples,s3]"
COPY examples /home/elastic/examples
WORKDIR /home/elastic
USER 10000
# With no shell in between, which would keep SIGTERM to itself.
ENTRYPOINT ["elastic-run"]
