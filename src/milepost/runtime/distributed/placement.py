"""This process's part in a job."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """By default, a job of one process."""

    source: str = ""
    """What described the job, for messages."""
    role: Literal["trainer", "ps", "evaluator"] = "trainer"
    index: int = 0
    """Among those of its role. Trainer 0 is the chief."""
    trainers: tuple[str, ...] = ("the trainer",)
    """Their names, for messages."""
    chief: Address | None = None
    servers: tuple[Address, ...] = ()
    host: str | None = None
    """The only address that this process may listen on, where it was given one."""
    local_index: int = 0
    local_count: int = 1
    """Trainers on this host."""
    evaluator: Literal["none", "listed", "possible"] = "none"
    """A `TF_CONFIG` cluster may have an evaluator that its map does not list."""
    launcher_store: bool = False
    """torchrun's agent, and not the chief, listens at the chief's address."""
    cores: int | None = None
    """Those that a scheduler has given this process alone."""
    model_dir: str | None = None

    @property
    def is_chief(self) -> bool:
        return self.role == "trainer" and self.index == 0

    @property
    def ranks(self) -> int:
        """Processes that take each step together."""
        return len(self.trainers) if self.role == "trainer" and not self.servers else 1

    @property
    def name(self) -> str:
        if self.role == "trainer":
            return self.trainers[self.index]
        return self.server_name(self.index) if self.role == "ps" else "the evaluator"

    def server_name(self, index: int) -> str:
        return f"ps {index} ({self.servers[index]})"

    def __str__(self) -> str:
        count = len(self.trainers)
        manner = f"asynchronous, on {len(self.servers)} ps" if self.servers else "synchronous"
        return f"{self.source}: this is {self.name}, in a job of {count} trainer{'s' * (count > 1)} ({manner})"


def rank_names(count: int) -> tuple[str, ...]:
    return tuple(f"rank {rank}" for rank in range(count))
