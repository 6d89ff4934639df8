"""Fills packs of a fixed number of tokens with whole examples."""

import bisect
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[np.int64], capacity: int) -> list[list[int]]:
    """Returns each pack's examples. Longest first, each goes to the pack that it fills best.

    An example that is longer than `capacity` has a pack of its own.
    """
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of `by_room` that have a pack, in order
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(rooms, length)
        if place < len(rooms):
            room = rooms[place]
            chosen = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        else:
            room, chosen = capacity, []
            packs.append(chosen)
        chosen.append(index)
        if not by_room[room - length]:
            bisect.insort(rooms, room - length)
        by_room[room - length].append(chosen)
    return packs
