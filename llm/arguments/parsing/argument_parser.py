"""The parser for users' own scripts."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm.arguments.base import warn_unused
from llm.arguments.data import DataArgument
from llm.arguments.model import ModelArgument
from llm.arguments.parsing.help_text import help_text
from llm.arguments.parsing.parser import build, read
from llm.errors import Faults, InputError


class ArgumentParser:
    """Reads a JSON, YAML or `.args` file, with flags over it, into dataclasses.

    It takes Sculler's argument classes, subclasses of them with more fields, and plain
    dataclasses. Each method returns one instance of each class, in the same order. The methods
    are named as in `HfArgumentParser` and PaddleNLP's `PdArgumentParser`.
    """

    def __init__(self, dataclass_types: type | Iterable[type]) -> None:
        self.classes = (
            [dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types)
        )

    def parse_args_into_dataclasses(self, args: Sequence[str] | None = None) -> tuple[Any, ...]:
        """Parses `[CONFIG] [--key value ...]`, by default from the script's command line.

        As argparse does, it exits after printing `--help`, and with status 2 after an error.
        """
        words = list(sys.argv[1:] if args is None else args)
        if {"-h", "--help"} & set(words):
            usage = f"usage: {Path(sys.argv[0]).name} [CONFIG] [--key value ...]"
            print(help_text(usage, self.classes))
            sys.exit(0)
        try:
            return self._parse(words)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_code)

    parse_json_file_and_cmd_lines = parse_yaml_file_and_cmd_lines = parse_args_into_dataclasses

    def parse_json_file(self, path: str | os.PathLike[str]) -> tuple[Any, ...]:
        """Parses a config file, whose suffix tells its format. Raises InputError."""
        return self._parse([os.fspath(path)])

    parse_yaml_file = parse_json_file

    def parse_dict(self, args: Mapping[str, Any]) -> tuple[Any, ...]:
        """Parses a config that is already in memory. Raises InputError."""
        return self._parse([], args)

    def _parse(
        self, words: Sequence[str], config: Mapping[str, Any] | None = None
    ) -> tuple[Any, ...]:
        faults = Faults()
        given = read(self.classes, words, faults, config=config)
        instances = build(self.classes, given, faults)
        faults.raise_any()
        warn_unused(given.ignored.items())
        model = next((each for each in instances if isinstance(each, ModelArgument)), None)
        data = next((each for each in instances if isinstance(each, DataArgument)), None)
        if model and data:
            model.fill_model_max_length(data.max_length)
        return tuple(instances)
