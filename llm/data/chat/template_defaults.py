"""Writes a tuning's system prompt and thinking switch into its chat template, as defaults.

Other tools read only the template, so this is how they come to prompt the model as it was tuned.
"""

import json
from collections.abc import Mapping
from typing import Any

# Starts the one line that holds the defaults.
_HEADING = "{#- The defaults that the model was tuned with #}"


def with_defaults(template: Any, settings: Mapping[str, Any]) -> Any:
    """The template, or each of several named ones, with these defaults in place of any earlier."""
    if isinstance(template, dict):
        return {name: with_defaults(text, settings) for name, text in template.items()}
    if not template:
        return template
    if template.startswith(_HEADING):
        template = template.partition("\n")[2]
    line = ""
    if system := settings.get("default_system"):
        message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
        line += (
            '{%- if messages and messages[0]["role"] not in ["system", "developer"] %}'
            f"{{%- set messages = [{message}] + messages %}}{{%- endif %}}"
        )
    if (thinks := settings.get("enable_thinking")) is not None and "enable_thinking" in template:
        line += (
            "{%- if enable_thinking is not defined %}"
            f"{{%- set enable_thinking = {json.dumps(thinks)} %}}{{%- endif %}}"
        )
    return f"{_HEADING}{line}\n{template}" if line else template


def without_defaults(template: Any) -> Any:
    return with_defaults(template, {})
