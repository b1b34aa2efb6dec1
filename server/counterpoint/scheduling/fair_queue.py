"""The running and waiting sequence groups of each API request, in scheduling order.

In `num_running_seqs`, a group counts as one sequence, or as one per beam in a beam search.
"""

from collections import deque
from dataclasses import dataclass, field

from counterpoint.scheduling.sequence_group import SequenceGroup


@dataclass(slots=True, eq=False)
class _RequestQueue:
    """The unfinished groups of one request."""

    running: list[SequenceGroup] = field(default_factory=list)  # in order of admission
    waiting: deque[SequenceGroup] = field(default_factory=deque)
    num_running_seqs: int = 0  # summed over `running`


class _QueueIndex:
    """A set of requests, bucketed by `num_running_seqs` to find the extremes without a scan."""

    def __init__(self) -> None:
        self._buckets: dict[int, dict[_RequestQueue, None]] = {}
        self._bucket_keys: dict[_RequestQueue, int] = {}

    def update_queue(self, queue: _RequestQueue, is_member: bool) -> None:
        if (key := self._bucket_keys.pop(queue, None)) is not None:
            del self._buckets[key][queue]
            if not self._buckets[key]:
                del self._buckets[key]
        if is_member:
            self._bucket_keys[queue] = queue.num_running_seqs
            self._buckets.setdefault(queue.num_running_seqs, {})[queue] = None

    def get_least_running(self) -> _RequestQueue | None:
        return next(iter(self._buckets[min(self._buckets)])) if self._buckets else None

    def get_most_running(self) -> _RequestQueue | None:
        return next(reversed(self._buckets[max(self._buckets)])) if self._buckets else None


class FairQueue:
    """A queue of sequence groups: max-min fair between requests, and FIFO within a request.

    Requests with no running group are served first: those that ran before, and then new ones in
    order of arrival. After them comes the request with the fewest running sequences.
    """

    def __init__(self) -> None:
        self.running: list[SequenceGroup] = []  # in order of admission
        self.waiting: deque[SequenceGroup] = deque()  # in no particular order
        self.num_running_seqs = 0  # summed over `running`
        self.num_decode_rows = 0  # summed over `running`
        self._queues: dict[int | SequenceGroup, _RequestQueue] = {}
        self._inactive_queues: deque[_RequestQueue] = deque()  # those with no running group
        self._backlogged_queues = _QueueIndex()  # those with both running and waiting groups
        self._multi_group_queues = _QueueIndex()  # those with several running groups

    def add_group(self, group: SequenceGroup) -> None:
        if (queue := self._queues.get(_get_request_key(group))) is None:
            queue = self._queues[_get_request_key(group)] = _RequestQueue()
            self._inactive_queues.append(queue)
        queue.waiting.append(group)
        self.waiting.append(group)
        self._update_index(queue)

    def remove_group(self, group: SequenceGroup) -> None:
        queue = self._queues[_get_request_key(group)]
        if group in queue.running:
            self._remove_running(queue, group)
            if queue.waiting and not queue.running:
                # Insert behind the head, which may be waiting for the whole KV cache to be free.
                # At index 0, every remaining group of this request would be admitted before it.
                self._inactive_queues.insert(1, queue)
        else:
            queue.waiting.remove(group)
            self.waiting.remove(group)
            if not (queue.waiting or queue.running):
                self._inactive_queues.remove(queue)
        if not (queue.waiting or queue.running):
            del self._queues[_get_request_key(group)]
        self._update_index(queue)

    def get_next_group(self) -> SequenceGroup | None:
        """Return the waiting group with the highest priority."""
        if self._inactive_queues:
            return self._inactive_queues[0].waiting[0]
        queue = self._backlogged_queues.get_least_running()
        return queue.waiting[0] if queue else None

    def start_group(self, group: SequenceGroup) -> None:
        """Move the result of `get_next_group` to `running`."""
        queue = self._queues[_get_request_key(group)]
        if not queue.running:
            self._inactive_queues.remove(queue)
        queue.waiting.remove(group)
        self.waiting.remove(group)
        queue.running.append(group)
        self.running.append(group)
        queue.num_running_seqs += group.beam_width
        self.num_running_seqs += group.beam_width
        self.num_decode_rows += group.num_decode_rows
        self._update_index(queue)

    def requeue_group(self, group: SequenceGroup) -> None:
        """Move a running group to the front of its request's queue."""
        queue = self._queues[_get_request_key(group)]
        self._remove_running(queue, group)
        queue.waiting.appendleft(group)
        self.waiting.appendleft(group)
        if not queue.running:
            self._inactive_queues.appendleft(queue)
        self._update_index(queue)

    def get_num_running_seqs(self, group: SequenceGroup) -> int:
        """Return the number of running sequences in the request of `group`."""
        return self._queues[_get_request_key(group)].num_running_seqs

    def find_eviction_victim(self) -> SequenceGroup | None:
        """Return the newest group of the request with the most running sequences.

        A request with only one running group is never selected.
        """
        queue = self._multi_group_queues.get_most_running()
        return queue.running[-1] if queue else None

    def _remove_running(self, queue: _RequestQueue, group: SequenceGroup) -> None:
        queue.running.remove(group)
        self.running.remove(group)
        queue.num_running_seqs -= group.beam_width
        self.num_running_seqs -= group.beam_width
        self.num_decode_rows -= group.num_decode_rows

    def _update_index(self, queue: _RequestQueue) -> None:
        self._backlogged_queues.update_queue(queue, bool(queue.running and queue.waiting))
        self._multi_group_queues.update_queue(queue, len(queue.running) > 1)


def _get_request_key(group: SequenceGroup) -> int | SequenceGroup:
    """Return the id of the API request that `group` belongs to, or `group` if it has none."""
    return group if group.request.api_request_id is None else group.request.api_request_id
