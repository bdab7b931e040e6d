"""Small JSON messages between the ranks, along a tree whose root is rank 0.

Collectives must come in one order, and any two of one size pair up. These messages may be sent from
any thread, and each names its phase, so decisions, saves, stops and failures use them.
"""

import json
import selectors
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fleetx.common.errors import InputError, RankLostError, explain_os_error
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control.peer import Peer, encoded, lost

FAILURE, LOSS = "failure", "loss"  # the topics that end every wait, with a rank and a message
_FLUSH_SECONDS = 5

Outcome = dict[str, Any]  # has a "result" or an "error"


class ControlPlane:
    """The default is one process."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        parent: Peer | None = None,
        children: Sequence[Peer] = (),
    ) -> None:
        self.rank, self.size, self.parent, self.children = rank, size, parent, list(children)
        self.neighbours = [*children, *filter(None, [parent])]
        self.pulses: dict[int, Any] = {}  # the latest from each neighbour; the watchdog takes them
        self._command = 0
        self._arrived = threading.Condition()
        self._letters: dict[tuple[str, int], deque[Any]] = defaultdict(deque)  # by lane, sender
        self._notices: dict[str, Any] = {}
        self._listeners: dict[str, Callable[[Any], None]] = {}
        if self.neighbours:
            threading.Thread(target=self._receive, name="control-receive", daemon=True).start()

    def next_command(self) -> None:
        """From now on, the messages of the commands before are not heard. A lost rank is."""
        self._command += 1

    def decide(
        self,
        phase: str,
        work: Callable[[], Any],
        conclude: Callable[[list[Any]], Any],
        lane: str = "main",
    ) -> Any:
        """Each rank runs `work`, and all return what rank 0 concludes from the list of results.

        All raise InputError if either function does on one rank, or if a rank is in another
        `phase`. Threads that decide at the same time each need a `lane` of their own.
        """
        lane, own = self._of_command(lane), _attempt(work) | {"phase": phase}
        if self.parent:
            self.parent.send(encoded(["letter", lane, [self.rank, own]]))
            conclusion = self._take(lane, 0)
        else:
            own = json.loads(encoded(own)) if self.children else own  # as the others' arrive
            outcomes = [own, *(self._take(lane, rank) for rank in range(1, self.size))]
            conclusion = _attempt(lambda: conclude(_results_of(outcomes)))
            if self.children:
                self._send_down(encoded(["letter", lane, [0, conclusion]]))
        if self.children:
            self.flush()  # the caller may go on to wait for them in a call that holds the GIL
        if "error" in conclusion:
            raise InputError(conclusion["error"])
        return conclusion["result"]

    def on_first(self, phase: str, work: Callable[[], Any], lane: str = "main") -> Any:
        """Once all ranks have come, rank 0 runs `work`. All get its result, or its InputError."""
        return self.decide(phase, lambda: None, lambda _: work(), lane)

    def all_gather(self, phase: str, value: Any) -> list[Any]:
        return self.decide(phase, lambda: value, list)

    def barrier(self, phase: str) -> None:
        self.on_first(phase, lambda: None)

    def leave(self, lane: str) -> None:
        """Waits for the other ranks, but not for one that has failed or ended."""
        with suppress(RankLostError):
            self.on_first(lane, lambda: None, lane)

    def announce(self, topic: str, value: Any) -> None:
        """All ranks hear only the first announcement of a topic that reaches rank 0."""
        if self.parent:
            self.parent.send(encoded(["notice", self._of_command(topic), value]))
        else:
            self.announce_below(topic, value)

    def announce_below(self, topic: str, value: Any) -> None:
        """To this rank and its part of the tree, for when the way to rank 0 is cut."""
        self._post(self._of_command(topic), value)

    def listen(self, topic: str, listener: Callable[[Any], None]) -> None:
        """`listener` must not block."""
        with self._arrived:
            self._listeners[topic := self._of_command(topic)] = listener
            if topic in self._notices:
                listener(self._notices[topic])

    def pulse(self, value: Any) -> None:
        """Tells the neighbours, who do not pass it on."""
        for peer in self.neighbours:
            peer.send(encoded(["pulse", "", value]))

    def first_fault(self, seconds: float = 0) -> tuple[int, str] | None:
        """The rank that failed or ended first, and the message for users."""
        with self._arrived:
            return self._arrived.wait_for(self._fault, seconds)

    def flush(self) -> None:
        """Waits, but not for long, until the sending threads have sent what they were given."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        for sent in [peer.flushed() for peer in self.neighbours]:
            sent.wait(deadline - time.monotonic())

    def _of_command(self, topic: str) -> str:
        return topic if topic == LOSS else f"{self._command}/{topic}"

    def _fault(self) -> tuple[int, str] | None:
        topics = self._of_command(FAILURE), LOSS
        return next((fault for topic, fault in self._notices.items() if topic in topics), None)

    def _take(self, lane: str, sender: int) -> Any:
        with self._arrived, heartbeat.waiting():
            # Nothing may release the lock between this look and the wait, or a wake-up is lost.
            while not self._letters[lane, sender]:
                if fault := self._fault():
                    raise RankLostError(fault[1])
                self._arrived.wait()
            return self._letters[lane, sender].popleft()

    def _send_down(self, message: bytes) -> None:
        with self._arrived:  # so that all children get the messages in one order
            for child in self.children:
                child.send(message)

    def _post(self, topic: str, value: Any) -> None:
        with self._arrived:
            if topic in self._notices:
                return
            self._send_down(encoded(["notice", topic, value]))
            self._notices[topic] = value
            self._arrived.notify_all()
            if listener := self._listeners.get(topic):
                listener(value)

    def _receive(self) -> None:
        with selectors.DefaultSelector() as selector:
            for peer in self.neighbours:
                selector.register(peer.connection, selectors.EVENT_READ, peer)
            while selector.get_map():
                for peer in [key.data for key, _ in selector.select()]:
                    try:
                        message = peer.connection.recv_bytes()
                    except (EOFError, OSError):
                        selector.unregister(peer.connection)
                        message = encoded(["notice", LOSS, [peer.rank, lost(peer.rank)]])
                    self._route(peer, message)

    def _route(self, peer: Peer, message: bytes) -> None:
        """What comes from a child is for rank 0, and what comes from the parent is for all."""
        kind, topic, value = json.loads(message)
        if kind == "pulse":
            self.pulses[peer.rank] = value
        elif self.parent and peer is not self.parent:
            self.parent.send(message)
        elif kind == "notice":
            self._post(topic, value)
        else:
            with self._arrived:
                if peer is self.parent:
                    self._send_down(message)
                self._letters[topic, value[0]].append(value[1])
                self._arrived.notify_all()


def _attempt(work: Callable[[], Any]) -> Outcome:
    """The result of `work`, or an error that the user can mend, in a form that can travel."""
    try:
        return {"result": work()}
    except InputError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": explain_os_error(error)}


def _results_of(outcomes: list[Outcome]) -> list[Any]:
    for rank, outcome in enumerate(outcomes):
        if outcome["phase"] != outcomes[0]["phase"]:
            raise InputError(
                f"the ranks are out of step: rank {rank} has reached {outcome['phase']}, but "
                f"rank 0 {outcomes[0]['phase']}; check that all run the same code on the same files"
            )
    for rank, outcome in enumerate(outcomes):
        if "error" in outcome:
            is_common = all(other == outcome for other in outcomes)
            raise InputError(outcome["error"] + ("" if is_common else f" (on rank {rank})"))
    return [outcome["result"] for outcome in outcomes]
