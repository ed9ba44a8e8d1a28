"""Replays the calls of several ranks against each other, as if every call blocked until its partners had made it too.

That is stricter than NCCL and gloo, which buffer a little, so calls that get through here cannot deadlock there. Ranks
that were not recorded are taken to be always ready.
"""

from collections import deque
from itertools import groupby


class MismatchError(AssertionError):
    pass


def replay(calls_by_rank):
    """Raises a `MismatchError` if ranks would wait for each other for ever, or exchange different things."""
    queues = {rank: _turns(calls) for rank, calls in calls_by_rank.items()}
    while waiting := {rank: queue[0] for rank, queue in queues.items() if queue}:
        progressed = [_complete(rank, waiting, queues.keys()) for rank in waiting]
        if not any(progressed):
            lines = [f"rank {rank} waits in {', '.join(map(_describe, turn))}" for rank, turn in waiting.items()]
            raise MismatchError("\n".join(["The ranks would hang:", *lines]))
        for rank, turn in waiting.items():
            if not turn:
                queues[rank].popleft()


def _turns(calls):
    """A turn is one collective, or the sends and receives that were posted together."""
    numbered = groupby(enumerate(calls), lambda pair: pair[0] if pair[1].batch is None else ("batch", pair[1].batch))
    return deque([call for _, call in turn] for _, turn in numbered)


def _complete(rank, waiting, recorded):
    """Removes one of `rank`'s calls and its partners' from `waiting`, if all of them are there."""
    for call in waiting[rank]:
        if call.peer is None:
            partners, kind, peer = [other for other in recorded if other != rank and other in call.ranks], None, None
        else:
            partners = [call.peer] if call.peer in recorded else []
            kind, peer = {"send": "recv", "recv": "send"}[call.kind], rank
        theirs = {other: _first(waiting.get(other, []), call.group, kind, peer) for other in partners}
        if not all(theirs.values()):
            continue
        for other, their_call in theirs.items():
            if _content(call) != _content(their_call):
                raise MismatchError(f"Rank {rank}'s {_describe(call)} meets rank {other}'s {_describe(their_call)}.")
            waiting[other].remove(their_call)
        waiting[rank].remove(call)
        return True
    return False


def _first(turn, group, kind, peer):
    return next((call for call in turn if (call.group, call.peer) == (group, peer) and kind in (None, call.kind)), None)


def _content(call):
    # In an all-to-all, each rank sends its own number of rows.
    return call.peer is None and call.kind, call.ranks, call.kind != "all_to_all" and call.bytes, call.detail


def _describe(call):
    partners = f"{len(call.ranks)} ranks from {call.ranks[0]}" if call.peer is None else f"rank {call.peer}"
    return f"{call.kind} of {call.bytes} bytes {call.detail} with {partners} (group {call.group}, step {call.step})"
