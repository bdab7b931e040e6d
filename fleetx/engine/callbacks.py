"""What a user's program learns of a run: events, on which it may stop it, and the outcome."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fleetx.distributed.control.plane import ControlPlane


@dataclass
class Event:
    kind: Literal["train", "eval", "test", "save"]
    step: int
    metrics: dict[str, Any] = field(default_factory=dict)  # as in metrics.jsonl
    checkpoint: Path | None = None  # of a save, once it is complete
    stops: bool = field(default=False, repr=False)

    def stop(self) -> None:
        """Makes the run save and end before its next step."""
        self.stops = True


Callback = Callable[[Event], object]
StopReason = Literal["signal", "max_time", "early_stopping", "callback"]


@dataclass(frozen=True)
class Outcome:
    step: int
    losses: dict[str, float]  # the last reported, by split; only on rank 0
    checkpoint: Path | None  # None if the run was stopped while it prepared its first step
    best_checkpoint: Path | None
    stop_signal: int  # 0 unless a signal stopped the run
    metrics: dict[str, dict[str, float]]  # the module's own, likewise by split
    stop_reason: StopReason | None = None  # None if the run came to its last step
    # By step: the loss and metrics of the validation before training, the best and the latest.
    validations: dict[int, dict[str, float]] = field(default_factory=dict)


class Callbacks:
    """They run on rank 0's main thread, between steps. Any thread may `add` an event."""

    def __init__(self, callbacks: Sequence[Callback], control: ControlPlane) -> None:
        self._control, self._callbacks = control, callbacks if control.rank == 0 else ()
        self._exist = control.on_first("the callbacks", lambda: bool(callbacks))
        self._events: deque[Event] = deque()
        self._stops = False
        self.error: BaseException | None = None  # to raise once the run is saved

    def add(self, event: Event) -> None:
        if self._callbacks:
            self._events.append(event)

    def want_to_stop(self, step: int) -> bool:
        """All ranks call this."""
        if not self._exist:
            return False
        self.deliver()
        return self._control.on_first(f"the callbacks of step {step}", lambda: self._stops)

    def deliver(self) -> None:
        while self._events and not self.error:
            event = self._events.popleft()
            try:
                for callback in self._callbacks:
                    callback(event)
            except (Exception, KeyboardInterrupt) as error:
                self.error, self._stops = error, True
            self._stops |= event.stops
