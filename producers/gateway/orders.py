"""The orders that the controller has committed, for a gateway to hand to agents."""

import logging
from collections.abc import Iterable

from confluent_kafka import Message

from fleethealth.schemas import codec
from fleethealth.schemas.control import HostState, Order
from fleethealth.schemas.errors import BadInput

log = logging.getLogger(__name__)


class OrderBook(dict[str, Order]):
    def follow(self, host_states: Iterable[Message]) -> None:
        for message in host_states:
            host = (message.key() or b"").decode(errors="replace")
            self.pop(host, None)
            try:
                if order := codec.decode(message.value(), HostState).order:
                    self[host] = order
            except BadInput as error:
                log.warning("the state of %r is passed over: %s", host, error)
