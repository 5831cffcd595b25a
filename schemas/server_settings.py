"""The settings of the server roles: Kafka, HTTP and monitoring."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleethealth.schemas.quantities import AtLeastOne, Period, Seconds

Url = Annotated[str, Meta(pattern=r"\A(https?://\S+)?\Z")]
MAX_CLUSTER_PARTITIONS = 1024


class Kafka(Struct, frozen=True):
    """These settings say how the roles connect to Kafka and how new topics are made. See kafka-security.md for TLS and
    logins."""

    host_partitions: Annotated[int, Meta(ge=1, le=4096)] = 4
    """Topics that are split by host get this many partitions, which is the most scanners that can share the work. It
    applies only to new topics."""
    cluster_partitions: Annotated[int, Meta(ge=1, le=MAX_CLUSTER_PARTITIONS)] = 4
    """Topics that are split by cluster get this many partitions, which is the most triage workers that can share the
    work. It applies only to new topics, and `fleethealth setup --triage-workers` may choose more."""
    replicas: Annotated[int, Meta(ge=1, le=9)] = 3
    """A new topic gets this many replicas, or one on each broker if there are fewer brokers."""
    heartbeat_hours: Annotated[float, Meta(ge=0.25, le=720)] = 2
    """Kafka keeps heartbeats for this many hours."""
    session_seconds: Annotated[float, Meta(ge=1, le=60)] = 6
    """A role that has died goes unnoticed for this long before another takes over its work. It must be no less than the
    broker's `group.min.session.timeout.ms`."""
    connect_seconds: Annotated[float, Meta(ge=0.5, le=600)] = 5
    """A command or a starting role gives up if it cannot connect to Kafka within this time."""
    security_protocol: Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"] = "plaintext"
    """This chooses whether connections to Kafka use TLS (`ssl`), a login (`sasl_plaintext`), both (`sasl_ssl`) or
    neither (`plaintext`)."""
    sasl_mechanism: Literal["plain", "scram-sha-256", "scram-sha-512"] = "plain"
    """The roles log in to Kafka with this SASL mechanism."""
    sasl_username: str = ""
    """The roles log in to Kafka with this user name."""
    sasl_password_file: str = ""
    """This file holds the password for `sasl_username`."""
    ca_file: str = ""
    """This file holds the authorities that signed the brokers' certificates. If it is empty, the system's authorities
    are used."""
    certificate_file: str = ""
    """This file holds the client's own certificate, for mutual TLS."""
    key_file: str = ""
    """This file holds the private key of `certificate_file`."""


class Http(Struct, frozen=True):
    """These settings say how a gateway or an API listens. See gateway.md."""

    listen: str = "127.0.0.1"
    """The server listens on this address. Any address other than loopback needs a `key_file`."""
    port: Annotated[int, Meta(ge=1, le=65_535)] = 8470
    """The server listens on this port."""
    key_file: str = ""
    """This file holds the keys that sign tokens. If it is set, every request needs a token."""
    tls_certificate: str = ""
    """The server uses TLS, with the certificate in this file."""
    tls_key: str = ""
    """This file holds the private key of `tls_certificate`."""


class Gateway(Struct, frozen=True):
    """These settings limit how a gateway takes agents' reports. See gateway.md."""

    requests_per_second: Annotated[float, Meta(gt=0, le=10**6)] = 2
    """Each host may send this many requests a second to each route, on average."""
    burst: AtLeastOne = 30
    """Each host may send this many requests at once before the rate limit applies."""
    kafka_seconds: Annotated[float, Meta(ge=0.1, le=60)] = 5
    """The gateway waits this long for Kafka to store a report, and then answers with status 503."""
    workers: Annotated[int, Meta(ge=0, le=256)] = 0
    """The gateway runs this many processes. With 0 it runs one for each core, up to 4."""


class Monitoring(Struct, frozen=True):
    """These settings cover the roles' logs and metrics, and the writing of heartbeats to a time-series database. See
    monitoring.md."""

    logs: Literal["text", "json"] = "text"
    """The roles and the agent write their logs in this format."""
    listen: str = "127.0.0.1"
    """A role serves its own `/metrics` and `/readyz` on this address."""
    port: Annotated[int, Meta(ge=0, le=65_535)] = 0
    """A role serves its own `/metrics` and `/readyz` on this port. With 0 it does not serve them."""
    stuck_seconds: Period = 60
    """A role reports that it is not ready once it has fallen this far behind."""
    remote_write_url: Url = ""
    """The `metrics` role writes heartbeats' values to this Prometheus remote-write address, which begins with `http://`
    or `https://`."""
    gather_seconds: Seconds = 0
    """The `metrics` role holds heartbeats for this long, and then writes each series' points together. This and
    `unchanged_seconds` may add up to 240 at most."""
    gather_mb: Annotated[float, Meta(ge=1, le=100_000)] = 512
    """The `metrics` role writes sooner if the heartbeats that it holds take this many megabytes of memory."""
    unchanged_seconds: Seconds = 0
    """The `metrics` role writes a value that stays the same only this often. With 0 it writes every value."""

    def __post_init__(self) -> None:
        if self.gather_seconds + self.unchanged_seconds > 240:
            raise ValueError(
                "gather_seconds and unchanged_seconds may add up to 240 at most, "
                "since Prometheus takes a series for gone after 5 minutes without a point"
            )
