"""What a command's log shows."""

import logging

from llm.arguments.paths import resolve_path
from llm.console import run_command
from llm.data.indexed.documents import training_sources


def test_a_shipped_sample_is_named_as_the_user_named_it(capsys):
    name = "sculler:samples/tickets/train.json"
    run_command(lambda: logging.getLogger("llm.data").info(f"{resolve_path(name)}: 256 rows"))
    assert capsys.readouterr().err == f"{name}: 256 rows\n"


def test_each_file_that_stays_out_of_a_corpus_is_named_once(capsys):
    folder = "sculler:samples/tickets"
    for names in ([folder], [f"{folder}/train.json", f"{folder}/dev.json"]):
        assert run_command(lambda names=names: training_sources(names, None, ["src"])) == 0
        printed = capsys.readouterr().err
        assert printed.count("dev.json") == printed.count("another output_prefix") == 1
