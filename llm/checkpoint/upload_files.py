"""Which of a result's files are uploaded, and what is removed from the uploaded copies."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from llm.arguments.paths import looks_local
from llm.checkpoint.upload_destinations import Destination
from llm.data.chat.base_templates import PROMPT_SETTINGS_KEY
from llm.data.chat.template_defaults import with_defaults

logger = logging.getLogger(__name__)

_WEIGHTS = r"(adapter_)?model(-[\w-]+)?\.(safetensors|gguf)"
_CONFIGS = (
    r"(adapter_|generation_|tokenizer_|quantize_|(video_)?(pre)?processor_|audio_tokenizer_)?"
    r"config\.json"
    r"|base_(changes|weights)\.json"
)
_TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
_OTHERS = (
    r"model\.safetensors\.index\.json|(weight|act)_scales\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|tekken|emoji)\.json|merges\.txt|bpe\.codes"
    r"|vocab\.(json|txt|bpe)|[^/]+\.(model|spm|tiktoken)"
    r"|README\.md|[^/]+\.py"  # its card, and a model's own code
)
_MODEL_FILE = re.compile("|".join([_WEIGHTS, _CONFIGS, _TEMPLATES, _OTHERS]))
# The files of one set of weights, in one piece or in shards, under each name that a loader tries.
_SHARD = r"(-\d+-of-\d+)?"
_WEIGHT_SETS = (
    rf"model{_SHARD}\.safetensors(\.index\.json)?|pytorch_model{_SHARD}\.bin(\.index\.json)?",
    r"adapter_model\.(safetensors|bin)",
)
_PATH_KEY = re.compile(r"(^|_)(path|file|dir)$")
_TOKENIZER_CONFIG = "tokenizer_config.json"


def is_model_file(name: str) -> bool:
    """Anything else, such as scores, replies and records, may show the data or the machine."""
    return bool(_MODEL_FILE.fullmatch(name))


def replaced_weights(present: Collection[str], uploaded: Collection[str]) -> list[str]:
    """The repository's shards and indexes that belong to the weights that an upload replaces."""
    sets = [each for each in _WEIGHT_SETS if any(re.fullmatch(each, name) for name in uploaded)]
    old = (name for name in present if any(re.fullmatch(each, name) for each in sets))
    return sorted(name for name in old if name not in uploaded)


def saved_system_prompt(folder: Path) -> str | None:
    if not (file := folder / _TOKENIZER_CONFIG).is_file():
        return None
    return json.loads(file.read_bytes()).get(PROMPT_SETTINGS_KEY, {}).get("default_system")


def copies_for(
    repo: Destination, folder: Path, names: Sequence[str], scratch: Path
) -> dict[str, Path]:
    """The files to upload: the weights in place, and copies of the rest without local paths."""
    files = {name: folder / name for name in names if re.fullmatch(_WEIGHTS, name)}
    for name in [name for name in names if name not in files]:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        files[name] = shutil.copyfile(folder / name, scratch / name)
        if re.fullmatch(_CONFIGS, name):
            _remove_paths(files[name], repo)
    if not repo.args.upload_system_prompt and saved_system_prompt(scratch):
        _remove_system_prompt(files)
    return files


def _remove_paths(file: Path, repo: Destination) -> None:
    def public(key: str, value: Any) -> Any:
        if not (_PATH_KEY.search(key) and isinstance(value, str) and value):
            return value
        if not (looks_local(value) or Path(value).exists()):
            return value
        known = repo.name_of(Path(value))
        if key == "base_model_name_or_path" and not known:
            logger.warning(
                f"The adapter's base, {value}, has no name on {repo.hub}, so the uploaded "
                f"{file.name} names none. Its users must load the base themselves."
            )
        return known

    text = file.read_bytes()
    config = json.loads(text, object_hook=lambda part: {k: public(k, v) for k, v in part.items()})
    if config != json.loads(text):
        _write(file, config)


def _remove_system_prompt(files: dict[str, Path]) -> None:
    """It stands in the tokenizer's config, and as a default in each chat template."""
    config = json.loads(files[_TOKENIZER_CONFIG].read_bytes())
    del config[PROMPT_SETTINGS_KEY]["default_system"]
    _write(files[_TOKENIZER_CONFIG], config)
    for name, file in files.items():
        if re.fullmatch(_TEMPLATES, name):
            file.write_text(
                with_defaults(file.read_text("utf-8"), config[PROMPT_SETTINGS_KEY]), "utf-8"
            )


def _write(file: Path, config: Any) -> None:
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")
