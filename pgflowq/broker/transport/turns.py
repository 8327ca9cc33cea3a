"""The order in which a connection's consumers take turns."""

from __future__ import annotations

from operator import attrgetter

from pgflowq.broker.transport.deliveries import DeliveryTracker
from pgflowq.broker.transport.options import Options
from pgflowq.broker.transport.subscriptions import Subscription


class Turns:
    """Chooses the subscriptions to take messages for next, and the one to hand a message to."""

    def __init__(self, tracker: DeliveryTracker, options: Options) -> None:
        self._tracker = tracker
        self._options = options

    def next_to_fill(self, due: list[Subscription]) -> list[Subscription]:
        """Choose the subscription that has waited longest, and the others of its channel.

        As on Redis, priorities then count across their queues. On RabbitMQ they do not, so a
        queue that serves the highest first takes its turn alone.
        """
        if not due:
            return []
        first = min(due, key=attrgetter("can_wait", "fetched_at"))
        peers = [s for s in due if s.window is first.window and s.no_ack == first.no_ack]
        peers = self._in_turn(peers, "filled_at")
        if self._tracker.serves_highest_first(peers[0].queue):
            return peers[:1]
        by_queue: dict[str, Subscription] = {}
        for each in peers:
            if not self._tracker.serves_highest_first(each.queue):
                by_queue.setdefault(each.queue.name, each)
        return list(by_queue.values())

    def next_to_serve(self, waiting: list[Subscription]) -> Subscription:
        """Channels take turns. Within one, the best priority wins, and then the queues' order."""
        if len(waiting) == 1:
            return waiting[0]
        window = min(waiting, key=attrgetter("can_wait", "served_at")).window
        peers = self._in_turn([each for each in waiting if each.window is window], "served_at")
        return min(peers, key=lambda each: (each.can_wait, each.ready[0].rank))

    def _in_turn(self, peers: list[Subscription], last_turn: str) -> list[Subscription]:
        """Put a channel's consumers in the order of `queue_order_strategy`."""
        match self._options.queue_order:
            case "priority":
                return peers
            case "sorted":
                return sorted(peers, key=attrgetter("queue.name"))
            case _:
                return sorted(peers, key=attrgetter(last_turn))
