"""The bounds of the numbers in settings."""

from typing import Annotated

from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0, le=366 * 86_400)]
Period = Annotated[float, Meta(ge=0.001, le=366 * 86_400)]
AtLeastOne = Annotated[int, Meta(ge=1, le=10_000_000)]
Share = Annotated[float, Meta(ge=0, le=1)]
