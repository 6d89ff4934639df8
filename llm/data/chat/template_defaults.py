"""Writes a tuning's system prompt and thinking switch into its chat template, as defaults.

Other tools read only the template, so this is how they come to prompt the model as it was tuned.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

# Starts the one line that holds the defaults.
_HEADING = "{#- The defaults that the model was tuned with #}"


def thinking_switch_of(template: str) -> str | None:
    """The variable that turns a template's reasoning on. DeepSeek's is `thinking`."""
    if "enable_thinking" in template:
        return "enable_thinking"
    return "thinking" if re.search(r"(?<![.\w])thinking is (not )?defined", template) else None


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
    thinks, switch = settings.get("enable_thinking"), thinking_switch_of(template)
    if thinks is not None and switch:
        line += (
            f"{{%- if {switch} is not defined %}}"
            f"{{%- set {switch} = {json.dumps(thinks)} %}}{{%- endif %}}"
        )
    return f"{_HEADING}{line}\n{template}" if line else template


def without_defaults(template: Any) -> Any:
    return with_defaults(template, {})
