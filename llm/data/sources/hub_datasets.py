"""Loads a data set from the Hugging Face hub, at the commit that the run has pinned."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm import atomic
from llm.errors import ScullerError
from llm.hub.errors import HubError
from llm.hub.huggingface import HuggingFaceRepo
from llm.hub.snapshots import pin
from llm.stored import digest, read_json_object


def load_hub_dataset(name: str, lazy: bool, split: str | None, options: dict[str, Any]) -> Any:
    """What `datasets.load_dataset` returns. `options` choose a configuration or a folder.

    That function asks the hub on every call, and after any failure it silently gives the commit
    that was cached last. So we note where it prepared each commit, and open that ourselves.
    """
    import datasets

    snapshot = pin(HuggingFaceRepo(name, kind="dataset"))
    key = digest(json.dumps(options, sort_keys=True))
    note = snapshot.repo.cache / "sculler" / f"{snapshot.commit}-{key}.json"
    prepared = read_json_object(note).get("prepared")
    if not lazy and prepared and (folder := _cache_root() / prepared).is_dir():
        return _open_prepared(name, folder).as_dataset(split=split)

    builder = datasets.load_dataset_builder(name, revision=snapshot.commit, **options)
    if (folder := Path(builder.cache_dir)).name != snapshot.commit:
        raise HubError(
            f"the hub did not give its commit {snapshot.commit[:10]}, and the cache has only "
            "another. Check the network, and try again"
        )
    if lazy:
        return builder.as_streaming_dataset(split=split)
    builder.download_and_prepare()
    with suppress(ScullerError):  # a shared cache may be read-only
        atomic.write_text(note, json.dumps({"prepared": "/".join(folder.parts[-4:])}))
    return builder.as_dataset(split=split)


def _cache_root() -> Path:
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE).expanduser()


def _open_prepared(name: str, folder: Path) -> Any:
    from datasets.packaged_modules.cache.cache import Cache

    config, version, commit = folder.parts[-3:]
    dataset_name = name.rpartition("/")[2]
    return Cache(
        repo_id=name, dataset_name=dataset_name, config_name=config, version=version, hash=commit
    )
