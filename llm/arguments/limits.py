"""Upper limits on arguments, far above real use. A typo then gives an error, not a hang."""

import json
from typing import Any

# For any number whose field has no limit of its own. Within these, a whole number is exact as a
# float, and any number survives a few products in float32.
MAX_INTEGER = 10**15
MIN_FLOAT, MAX_FLOAT = 1e-30, 1e30

MAX_CONFIG_SIZE = 4_000_000
MAX_KEYS = 1000
MAX_DEPTH = 64

# An epoch's number seeds its order, and numpy's seeds have 32 bits.
MAX_STEPS = 2**31
# Of a sequence or micro-batch whose length the arguments fix, whatever the data holds.
MAX_TOKENS = 2**24
MAX_BATCH = 2**24
MAX_LAYERS = 1024
MAX_WIDTH = 2**20
# For a number that multiplies another argument or a tensor.
MAX_FACTOR = 10**6
MAX_PROCESSES_PER_NODE = 256
MAX_PROCESSES = 2**16

_CONTAINERS = (dict, list, tuple)


class LimitError(ValueError):
    """A value is past a limit. The message is the rule, to follow the value's name."""


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, since one list may stand in many places.
        nested = {id(each): each for each in level if isinstance(each, _CONTAINERS)}.values()
        if not nested:
            return False
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    return True


def check_depth(value: Any) -> None:
    if is_too_deep(value):
        raise too_deep()


def too_deep() -> LimitError:
    return LimitError(f"must not be nested more than {MAX_DEPTH} levels deep")


def load_json(text: str, **options: Any) -> Any:
    """`json.loads`, which raises a LimitError where Python would run out of stack or digits."""
    try:
        value = json.loads(text, parse_int=_integer, **options)
    except RecursionError:
        raise too_deep() from None
    check_depth(value)
    return value


def _integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise LimitError("must not hold a number with thousands of digits") from None
