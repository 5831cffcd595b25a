"""A real Kubernetes control plane for each module, under the role that the docs give."""

import uuid

import pytest

from support.kube import Kube, connect, documented_role


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def kubeconfig(kube):
    return kube.kubeconfig_for("controller", documented_role())


@pytest.fixture(scope="module")
def backend(kubeconfig):
    return connect(kubeconfig)


@pytest.fixture
def node(kube):
    return kube.add_node(f"node-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def space(kube):
    return kube.add_namespace(f"team-{uuid.uuid4().hex[:8]}")
