"""Serves a model through OpenAI's API: `python run_serve.py --model_name_or_path M`."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import InferenceArgument
from llm.arguments.commands.serve import ServeArgument, parse_serve
from llm.console import command_main, reuse_freed_memory, set_progress_bars
from llm.errors import InputError


def serve(model_args: InferenceArgument, args: ServeArgument) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("Serving needs FastAPI and uvicorn. Run: pip install 'sculler[serve]'")
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.inference.engine import OUT_OF_MEMORY_ADVICE
    from llm.modeling.devices import explaining_memory_errors
    from llm.serving.models import load_models
    from llm.serving.server import Server, listen

    set_progress_bars(hidden=model_args.disable_tqdm)
    with listen(args) as listener:  # a port that is taken shows before the model loads
        with explaining_memory_errors(OUT_OF_MEMORY_ADVICE):
            models = load_models(model_args, args)
        Server(models, args, listener).run_until_stopped()


def start(words: Sequence[str]) -> None:
    reuse_freed_memory()
    serve(*parse_serve(words))


main = command_main("serve", start)

if __name__ == "__main__":
    sys.exit(main())
