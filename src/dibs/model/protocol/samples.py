"""The packet in which a worker tells the server what its attempts are using. None always means unknown.

Samples are no part of a session, and may be lost. Each packet therefore stands alone: it says for how long a
GPU has been idle, and not whether the GPU worked since the last packet.
"""

from typing import Annotated

from msgspec import Meta, Struct

from dibs.model.protocol.worker_messages import Message
from dibs.model.records import AttemptKey

Cores = Annotated[float, Meta(ge=0, le=10**6)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class GpuSample(Struct, frozen=True, omit_defaults=True):
    """The use of one GPU: by everyone, or by one attempt."""

    id: str
    utilisation: Fraction | None = None
    mem_bytes: Count | None = None
    idle_ms: Count | None = None
    """For how long there is known to have been no work. It is 0 while there is work."""


class AttemptSample(Struct, frozen=True, omit_defaults=True):
    key: AttemptKey
    cpu: Cores | None = None
    """The mean number of CPUs in use since the last sample."""
    mem_bytes: Count | None = None
    gpus: tuple[GpuSample, ...] = ()


class CardSample(Struct, frozen=True):
    """The use of one whole GPU, from which the server works out the use by leases and bookings."""

    total: GpuSample
    outside_idle_ms: Count | None = None
    """For how long all the GPU's work, if it had any, is known to have been that of attempts."""


class Samples(Message, tag="Samples"):
    """Reports the use by the attempts that have run for a second or more, and the use of every GPU."""

    age_ms: Count
    """The age of the oldest measurement in the packet."""
    attempts: list[AttemptSample]
    cards: list[CardSample]
