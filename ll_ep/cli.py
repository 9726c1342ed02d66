"""The `ll-ep` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from .deep_ep_alias import deep_ep_in, install_as_deep_ep


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def run_program(parser: argparse.ArgumentParser, is_module: bool, command: list[str]) -> NoReturn:
    if not command:
        parser.error("name a script, or a module after -m")
    program = Path(command[0])
    if not is_module and not program.exists():
        parser.error(f"{program} does not exist: name a Python script, or a module after -m")
    # Python searches this folder before PYTHONPATH.
    first = Path.cwd() if is_module else program if program.is_dir() else program.resolve().parent
    if not os.environ.get("PYTHONSAFEPATH") and (found := deep_ep_in(first)):
        parser.error(
            f"{found} would be imported instead of ll_ep: use another folder, or set PYTHONSAFEPATH=1"
        )
    install_as_deep_ep()
    # In place of this process, so that signals and the exit status are the program's own.
    os.execv(sys.executable, [sys.executable, *(["-m"] if is_module else []), *command])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ll-ep", description="Expert-parallel dispatch and combine.")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "decode with a model's experts spread over local ranks, and check it against the whole model"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--model", help="a transformers MoE model on the hub or in a folder (default: a small one)"
    )
    demo.add_argument("--prompt", help="what --model is asked")
    demo.add_argument("--ranks", type=positive, default=2, help="processes (default: %(default)s)")
    demo.add_argument("--tokens", type=positive, default=32, help="tokens to generate (default: %(default)s)")
    demo.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    summary = "run a Python program so that its `import deep_ep` gives ll_ep"
    run = commands.add_parser("run", help=summary, description=summary, usage="%(prog)s [-m] program ...")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="a script or module, and its arguments")
    options = parser.parse_args(arguments)

    if options.command == "run":
        run_program(run, options.is_module, options.program)
    if options.prompt is not None and not options.model:
        demo.error("--prompt needs --model: the default model is random and has no tokenizer")
    if find_spec("transformers") is None:
        demo.error("it needs transformers: install ll_ep with the extra [demo]")
    from .demo import run_demo

    return run_demo(options.model, options.prompt, options.ranks, options.tokens, options.device)
