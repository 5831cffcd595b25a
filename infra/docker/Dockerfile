# From the root of a clone: docker build -f infra/docker/Dockerfile -t fleethealth:0.2.0 .
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY . /src
RUN python -m venv /opt/fleethealth \
    && /opt/fleethealth/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[server]"
# Kafka's jars, so that `demo` and `up` need no network.
RUN XDG_CACHE_HOME=/var/cache /opt/fleethealth/bin/python -c 'from fleethealth.infra.kafka import jars; jars.class_path()'

FROM ${BASE}
# smartctl is for the agent.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends smartmontools \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/fleethealth --create-home fleethealth
COPY --from=build /opt/fleethealth /opt/fleethealth
COPY --from=build /var/cache/fleethealth /var/cache/fleethealth
ENV PATH=/opt/fleethealth/bin:$PATH XDG_CACHE_HOME=/var/cache
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/fleethealth
ENTRYPOINT ["fleethealth"]
CMD ["--help"]
