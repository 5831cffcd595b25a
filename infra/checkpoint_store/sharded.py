"""Calls torch.distributed.checkpoint, and raises the store's own errors in place of its wrapper."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch.distributed.checkpoint as dcp

from fleethealth.infra.checkpoint_store.errors import Fenced
from fleethealth.schemas.errors import BadInput, Unavailable


def save(state_dict: dict[str, Any], writer: Any, process_group: Any, planner: Any) -> None:
    with _unwrapped():
        dcp.save(state_dict, storage_writer=writer, process_group=process_group, planner=planner)


def async_save(state_dict: dict[str, Any], writer: Any, process_group: Any, planner: Any) -> Future[None]:
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()  # one rank cannot cancel what the others wait for

    def pass_on(upload: Future[Any]) -> None:
        try:
            with _unwrapped():
                upload.result()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    upload = dcp.async_save(state_dict, storage_writer=writer, process_group=process_group, planner=planner)
    upload.add_done_callback(pass_on)
    return outcome


def load(state_dict: dict[str, Any], reader: Any, process_group: Any, planner: Any) -> None:
    with _unwrapped():
        dcp.load(state_dict, storage_reader=reader, process_group=process_group, planner=planner)


@contextmanager
def _unwrapped() -> Iterator[None]:
    """Every rank is sent the failures of all, so they all pick the same one."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        for kind in (Fenced, BadInput, Unavailable):
            for error in _failures(wrapper):
                if isinstance(error, kind):
                    raise error from None
        raise


def _failures(wrapper: Any) -> Iterator[BaseException]:
    for _, (error, _) in sorted(wrapper.failures.items()):
        yield from _failures(error) if isinstance(error, dcp.CheckpointException) else [error]
