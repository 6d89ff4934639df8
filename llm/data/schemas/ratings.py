"""Refuses rows that rate a reply or classify a text, which are not examples to imitate."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llm.data.formats.rows import RowError

_PREFERENCE_KEY = re.compile(
    r"(\w+_)?(chosen|rejected)(_(response|messages|reply|answer))?|response_[jk01]"
)
RATING_KEYS = ("label", "kto_tag")
_CLASS_KEYS = ("label_text", "label", "labels")


def preference_keys(keys: Collection[str]) -> list[str]:
    matches = list(filter(None, map(_PREFERENCE_KEY.fullmatch, keys)))
    # Alone, a key such as `date_rejected` is ordinary metadata.
    is_pair = {match[2] for match in matches} >= {"chosen", "rejected"}
    return [match[0] for match in matches if is_pair or not match[1]]


def preference_error(keys: list[str]) -> RowError:
    chosen = next((key for key in keys if "chosen" in key), "KEY")
    return RowError(
        f"it is a preference row, with `{'` and `'.join(keys[:2])}`. Set stage to dpo or rm to "
        "train on such rows. To learn only the better reply, set columns to "
        f'{{"response": "{chosen}"}}'
    )


def check_not_rated_bad(
    unread: Mapping[str, Any], rating_keys: Collection[str], numbers_are_ratings: bool
) -> None:
    """KTO's rows look like any others, but for a label that says whether the reply is good."""
    bad = ("false", "0", "0.0", "-1") if numbers_are_ratings else ("false",)
    for key in rating_keys:
        if str(value := unread.get(key)).strip().lower() in bad:
            raise RowError(
                f"its `{key}` is {value}, which marks its reply as bad. Set stage to kto to train "
                f'on rated replies. If `{key}` is not a rating, set columns to {{"label": null}}'
            )


def check_not_classified(unread: Collection[str]) -> None:
    for key in _CLASS_KEYS:
        if key in unread:
            raise RowError(
                f"it is a classification row, with `text` and `{key}`. To learn the label, pass "
                f"""--columns '{{"prompt": "text", "response": "{key}"}}'; to learn the text, """
                """--columns '{"text": "text"}'"""
            )
