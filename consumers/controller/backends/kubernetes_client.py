"""Requests to a Kubernetes API server. Nothing here retries or sleeps, and every failure is an Unavailable."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx2
import msgspec
from lightkube import ApiError, ConfigError, KubeConfig
from lightkube.config.client_adapter import ConnectionParams
from lightkube.config.kubeconfig import SERVICE_ACCOUNT, SingleConfig
from lightkube.core.generic_client import BasicRequest, GenericSyncClient
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta
from lightkube.resources.core_v1 import Node, NodeStatus, Pod
from lightkube.types import PatchType

from fleethealth.consumers.controller.backends.kubernetes_nodes import MANAGER, MAX_TEXT_CHARS, NodeObject
from fleethealth.infra.tls import accept_older_certificates
from fleethealth.schemas import settings
from fleethealth.schemas.errors import BadInput, Unavailable

T = TypeVar("T")

PAGE_SIZE = 500
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
NAME = re.compile(r"(?=.{1,253}\Z)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


class Position(msgspec.Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str
    next_page: str | None = None


class _Nodes(msgspec.Struct):
    metadata: Position
    items: list[NodeObject]


class CustomObject(msgspec.Struct):
    metadata: ObjectMeta
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}


class Rejected(Unavailable):
    def __init__(self, request: BasicRequest, error: ApiError) -> None:
        self.code, details = error.response.status_code, error.status.details
        self.causes = {cause.reason: cause.message for cause in (details and details.causes) or ()}
        # A proxy's 404, or one for a wrong path, names no object.
        self.is_missing_object = self.code == 404 and bool(details and details.name)
        message = (error.status.message or "")[:MAX_TEXT_CHARS]
        super().__init__(f"Kubernetes answered {self.code} to {request.method} /{request.url}: {message}")


class Call:
    """The requests of one call, under one deadline. A request about an object that does not exist gives None."""

    def __init__(self, client: GenericSyncClient, seconds: float) -> None:
        self._client, self._seconds, self._deadline = client, seconds, time.monotonic() + seconds

    def get(self, kind: Any, name: str, namespace: str | None = None) -> Any:
        if not NAME.fullmatch(name):  # lightkube puts a name in the URL as it is
            return None
        return _checked(self._send("get", self._client.prepare_request("get", kind, name=name, namespace=namespace)))

    def custom_object(self, api_version: str, plural: str, namespace: str, name: str) -> CustomObject | None:
        group, _, version = api_version.partition("/")
        if not all(map(NAME.fullmatch, (group, version, plural, namespace, name))):
            return None
        request = BasicRequest("GET", f"apis/{api_version}/namespaces/{namespace}/{plural}/{name}")
        request.response_type = CustomObject  # type: ignore[assignment]
        found: CustomObject | None = _checked(self._send("get", request))
        return found

    def patch(self, kind: Any, name: str | None, patch: dict[str, Any], namespace: str | None = None) -> Any:
        if not NAME.fullmatch(name or ""):
            return None
        headers = {"Content-Type": PatchType.STRATEGIC.value}  # a plain merge would erase the other conditions
        request = self._client.prepare_request("patch", kind, patch, name, namespace, headers=headers)
        return _checked(self._send("patch", request))

    def create(self, body: Any, namespace: str | None, name: str | None = None) -> None:
        request = self._client.prepare_request("post", obj=body, name=name, namespace=namespace)
        request.response_type = None
        self._send("post", request)

    def delete_pod(self, pod: ObjectMeta, options: DeleteOptions) -> None:
        request = self._client.prepare_request("delete", Pod, name=pod.name, namespace=pod.namespace)
        request.data = options
        self._send("delete", request)

    def listing(
        self, kind: Any, namespace: str | None = None, *, fields: str | None = None, labels: str | None = None
    ) -> Iterator[Any]:
        query = {"limit": PAGE_SIZE, "fieldSelector": fields, "labelSelector": labels}
        request, has_more = self._client.prepare_request("list", kind, namespace=namespace, params=query), True
        while has_more:
            has_more, _, page = self._send("list", request)  # which moves the request on to the next page
            yield from map(_checked, page)

    def node_page(self, token: str | None) -> tuple[list[NodeObject], str, str | None]:
        """With the version of the whole listing, and the token of its next page."""
        request = self._client.prepare_request("list", Node, params={"limit": PAGE_SIZE, "continue": token})
        request.response_type = _Nodes  # type: ignore[assignment]
        page = self._send("list", request, decode_as="get")
        return page.items, page.metadata.version, page.metadata.next_page

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        """For what lightkube's models would change or be slow at. An object that does not exist raises Rejected."""
        request = BasicRequest(method, path, params=query, data=body)
        with failures_as_unavailable(request, self._seconds):
            response = self._response(request)
            self._client.raise_for_status(response)  # type: ignore[no-untyped-call]
            return response.content

    def decoded(self, kind: type[T], path: str, **query: Any) -> T:
        with failures_as_unavailable(BasicRequest("GET", path), self._seconds):
            return msgspec.json.decode(self.request("GET", path, **query), type=kind)

    def _response(self, request: BasicRequest) -> httpx2.Response:
        if (seconds_left := self._deadline - time.monotonic()) <= 0:
            raise httpx2.TimeoutException("")
        request.timeout = httpx2.Timeout(seconds_left)
        response: httpx2.Response = self._client.send(self._client.build_adapter_request(request))
        return response

    def _send(self, method: str, request: BasicRequest, decode_as: str = "") -> Any:
        if request.response_type in (Node, NodeStatus):
            request.response_type = NodeObject  # type: ignore[assignment]
        try:
            with failures_as_unavailable(request, self._seconds):
                return self._client.handle_response(decode_as or method, self._response(request), request)
        except Rejected as rejected:
            if rejected.is_missing_object and method != "list":
                return None
            raise


@contextmanager
def failures_as_unavailable(request: BasicRequest, seconds: float) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise Rejected(request, error) from None
    except httpx2.TimeoutException:
        raise Unavailable(f"Kubernetes did not answer in full within {seconds:g} s") from None
    except (httpx2.NetworkError, httpx2.RemoteProtocolError, msgspec.DecodeError, RecursionError) as error:
        raise Unavailable(f"Kubernetes gave no usable answer: {error}") from None
    except (httpx2.HTTPError, ConfigError, OSError, ValueError, KeyError) as error:
        # Their own words may quote a token, or the output of a credential plugin.
        problem = f"the connection to Kubernetes or its credentials failed ({type(error).__name__})"
        if isinstance(error, ConfigError | FileNotFoundError):
            problem += "; an `exec` plugin in the kubeconfig must be on the PATH, succeed, and use apiVersion v1beta1"
        raise Unavailable(problem) from None


class _Connection(ConnectionParams):
    def httpx_params(self, config: SingleConfig) -> dict[str, Any]:
        params = super().httpx_params(config)
        accept_older_certificates(params["verify"])
        return params


def client_for(settings: settings.Scheduler) -> GenericSyncClient:
    """The layer under lightkube's `Client`, which has no precondition on a delete and takes no written selector."""
    source = settings.kubeconfig
    if not source:
        raise BadInput('scheduler.kubeconfig: give the path of a kubeconfig file, or "in-cluster"')
    try:
        if source == "in-cluster":
            config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
        else:
            config = KubeConfig.from_file(source).get(settings.context or None)
        # lightkube would take a missing server for http://localhost:8080.
        if not config or not config.user or httpx2.URL(config.cluster.server).scheme != "https":
            raise ConfigError("the context needs a user and an https:// server")
        return GenericSyncClient(_Connection(trust_env=False), config, field_manager=MANAGER)
    except (ConfigError, OSError) as error:
        raise BadInput(f"scheduler.kubeconfig: cannot use {source}: {error}") from None
    except KeyError as error:
        raise BadInput(f"scheduler.kubeconfig: cannot use {source}: {error} is missing") from None
    except Exception:  # lightkube checks little, and a YAML error quotes its line, which may hold a token
        raise BadInput(f"scheduler.kubeconfig: {source} is not a valid kubeconfig") from None


def _checked(found: Any) -> Any:
    """To lightkube every part of an object is optional, and a label may be of any type."""
    if found is not None:
        meta = found.metadata
        texts = (meta.name, *(meta.labels or {}).values(), *(meta.annotations or {}).values()) if meta else (None,)
        if not all(isinstance(text, str) for text in texts):
            raise Unavailable("Kubernetes gave no usable answer: an object has no name, or a label that is not text")
    return found
