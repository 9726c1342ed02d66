"""The `ll-ep` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.util import find_spec


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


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
    options = parser.parse_args(arguments)

    if options.prompt is not None and not options.model:
        demo.error("--prompt needs --model: the default model is random and has no tokenizer")
    if find_spec("transformers") is None:
        demo.error("it needs transformers: install ll_ep with the extra [demo]")
    from .demo import run_demo

    return run_demo(options.model, options.prompt, options.ranks, options.tokens, options.device)
