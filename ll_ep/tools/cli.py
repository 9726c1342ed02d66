"""The `ll-ep` command. Each subcommand has a function that adds its options, and one that carries it out."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import torch

from ..api.alias import deep_ep_in, install_as_deep_ep
from ..comm.settings import BACKEND_NAMES
from ..common.shape import MAX_RANKS, within
from .bench import run_bench
from .bench.contenders import BUILT_IN
from .bench.files import why_unwritable
from .bench.job import DRAWN_ROUTINGS, Job
from .compare import Comparison, run_compare
from .compare.agreement import TIE
from .compare.loads import PROMPTS
from .compare.servers import Placement
from .doctor import Options, run_doctor
from .engine_size import DEFAULT_CAPS, run_engine_size
from .models import PRESETS, Model, find_model
from .recording import Recording
from .size import run_size
from .world import keep_to_loopback, launched_world, run_on_ranks

DEFAULT = " (default: %(default)s)"
USUAL_CAP = 128
USUAL_MODEL = "deepseek-v3"


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def positive_float(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive and finite, not {number}")
    return number


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")


def add_world(parser: ArgumentParser, least_ranks: int) -> None:
    add_device(parser)
    ranks_help = f"processes to start, without torchrun (default: one per GPU, and at least {least_ranks})"
    parser.add_argument("--ranks", type=positive, help=ranks_help)
    parser.add_argument("--ranks-per-node", type=positive, help="take each run of this many ranks for a node")
    parser.set_defaults(least_ranks=least_ranks)


def ranks_of(options: Namespace) -> int:
    if (world := launched_world()) and options.ranks not in (None, world.ranks):
        raise ValueError(f"--ranks is {options.ranks}, but the launcher started {world.ranks}: leave it out")
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    ranks = world.ranks if world else options.ranks or max(gpus, options.least_ranks)
    within("--ranks-per-node", options.ranks_per_node or 1, 1, MAX_RANKS, "pass fewer")
    return within("the number of ranks", ranks, 1, MAX_RANKS, "start fewer")


def add_model(parser: ArgumentParser) -> None:
    model_help = f"a config.json, its folder, a model on the hub, or one of {', '.join(PRESETS)}"
    parser.add_argument("--model", help=f"{model_help} (default: {USUAL_MODEL})")
    for name in Model._fields:
        parser.add_argument(f"--{name}", type=positive, help="in place of the model's")


def model_of(options: Namespace) -> Model:
    given = {name: value for name in Model._fields if (value := getattr(options, name))}
    model = find_model(USUAL_MODEL if options.model is None else options.model, **given)
    within("top-k", model.topk, 1, model.experts, "pass a smaller --topk, or more --experts")
    return model


def add_demo(parser: ArgumentParser) -> None:
    """decode with a model's experts spread over local ranks, and check it against the whole model"""
    parser.add_argument(
        "--model", help="a transformers MoE model on the hub or in a folder (default: a small one)"
    )
    parser.add_argument("--prompt", help="what --model is asked")
    parser.add_argument("--ranks", type=positive, default=2, help="processes" + DEFAULT)
    parser.add_argument("--tokens", type=positive, default=32, help="tokens to generate" + DEFAULT)
    add_device(parser)


def demo(parser: ArgumentParser, options: Namespace) -> int:
    if options.prompt is not None and not options.model:
        parser.error("--prompt needs --model: the default model is random and has no tokenizer")
    if find_spec("transformers") is None:
        parser.error("it needs transformers: install ll_ep with the extra [demo]")
    from ..demo import run_demo

    keep_to_loopback()
    return run_demo(options.model, options.prompt, options.ranks, options.tokens, options.device)


def add_run(parser: ArgumentParser) -> None:
    """run a Python program so that its `import deep_ep` gives ll_ep"""
    parser.usage = "%(prog)s [-m] program ..."
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script, module or command, and its arguments"
    )


def run(parser: ArgumentParser, options: Namespace) -> NoReturn:
    is_module, command = options.is_module, options.program
    if not command:
        parser.error("name a script, or a module after -m")
    program = Path(command[0])
    interpreter = [sys.executable, *(["-m"] if is_module else [])]
    if not is_module and not program.exists():
        if (found := shutil.which(command[0])) is None:
            parser.error(f"{program} does not exist: name a Python script, a command, or a module after -m")
        program, interpreter = Path(found), []  # It names its own.
    # Python searches this folder before PYTHONPATH.
    first = Path.cwd() if is_module else program if program.is_dir() else program.resolve().parent
    if not os.environ.get("PYTHONSAFEPATH") and (found := deep_ep_in(first)):
        parser.error(
            f"{found} would be imported instead of ll_ep: use another folder, or set PYTHONSAFEPATH=1"
        )
    install_as_deep_ep()
    # In place of this process, so that signals and the exit status are the program's own.
    command = [*interpreter, *command]
    os.execvp(command[0], command)


def add_doctor(parser: ArgumentParser) -> None:
    """check the installation, the hardware, and a round trip between every pair of ranks"""
    add_world(parser, least_ranks=2)
    parser.add_argument(
        "--timeout", type=positive_float, default=60, help="seconds to wait for a rank" + DEFAULT
    )
    soak_help = "go on with checked round trips for this long"
    parser.add_argument("--soak", type=positive_float, default=0, metavar="SECONDS", help=soak_help)
    parser.add_argument("--json", action="store_true", help="print JSON")


def doctor(parser: ArgumentParser, options: Namespace) -> int:
    with refusals_of(parser):
        ranks = ranks_of(options)
    chosen = Options(options.device, options.ranks_per_node, options.timeout, options.json, options.soak)
    return run_on_ranks(partial(run_doctor, chosen), ranks)


def add_bench(parser: ArgumentParser) -> None:
    """time dispatch and combine beside other ways of moving tokens, and check every result"""
    add = parser.add_argument
    names = f"any of {', '.join(BUILT_IN)} (default: all), and modules with DeepEP's Buffer"
    add("contenders", nargs="*", default=list(BUILT_IN), help=f"{names}. Speeds are relative to the first")
    add_model(parser)
    add_world(parser, least_ranks=1)
    add("--tokens", type=positive, nargs="+", default=[1, 8, 32, 128], help="per rank" + DEFAULT)
    add("--cap", type=positive, help="the buffer's most tokens per rank (default: the most --tokens)")
    routing_help = "uniform, skewed (by Zipf's law), or a file from `ll-ep record`"
    add("--routing", default="uniform", help=routing_help + DEFAULT)
    add("--layer", type=int, help="which of that file's layers (default: the middle one)")
    add("--format", choices=["fp8", "bf16"], default="fp8", help="of an expert-major dispatch" + DEFAULT)
    add("--hooks", action="store_true", help="time each send and each receive hook apart")
    add("--seconds", type=positive_float, default=0.3, help="the least time for each measurement" + DEFAULT)
    add("--backend", choices=BACKEND_NAMES, help="for ll_ep (default: its own choice)")
    add("--max-sms", type=positive, help="for ll_ep (default: all)")
    add("--json", type=Path, metavar="FILE", help="write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw them here, as .svg, .png or .pdf")


def traffic_of(options: Namespace) -> dict[str, object]:
    """A job's model and layer."""
    if options.routing in DRAWN_ROUTINGS:
        if options.layer is not None:
            raise ValueError("--layer picks from a recording: pass its file as --routing")
        return {"model": model_of(options)}
    if not (path := Path(options.routing)).is_file():
        raise ValueError(f"--routing is {path}, but must be {', '.join(DRAWN_ROUTINGS)} or a file")
    if options.model or options.experts or options.topk:
        raise ValueError(f"{path} gives the experts and top-k: leave out --model, --experts and --topk")
    recording = Recording.load(path)
    layers = len(recording.ids)
    layer = layers // 2 if options.layer is None else options.layer
    return {
        "model": recording.model._replace(hidden=options.hidden or recording.hidden),
        "layer": within("--layer", layer, 0, layers - 1, "the file has no others"),
    }


def bench(parser: ArgumentParser, options: Namespace) -> int:
    with refusals_of(parser):
        ranks, tokens = ranks_of(options), sorted(set(options.tokens))
        settings = {**vars(options), **traffic_of(options), "tokens": tokens}
        settings.update(cap=options.cap or tokens[-1], contenders=list(dict.fromkeys(options.contenders)))
        job = Job(**{field.name: settings[field.name] for field in fields(Job)})
        job.check(ranks, BUILT_IN)
    if options.plot and options.plot.suffix not in (".svg", ".png", ".pdf"):
        parser.error(f"--plot is {options.plot}, but must end in .svg, .png or .pdf")
    if options.plot and find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: install ll_ep with the extra [bench]")
    # A launcher's ranks hear it from rank 0, once they have met.
    if not launched_world() and (reason := why_unwritable(options.json, options.plot)):
        parser.error(reason)
    return run_on_ranks(partial(run_bench, job, options.json, options.plot), ranks)


def add_record(parser: ArgumentParser) -> None:
    """decode with a transformers model, and save its routing for `bench --routing`"""
    add = parser.add_argument
    add("model", help="its name on the hub, or its folder")
    add("file", type=Path, help="a new file for the ids and weights")
    add("--prompt", action="append", help="may be repeated (default: some prose and some code)")
    add("--tokens", type=positive, default=128, help="decode steps for each prompt" + DEFAULT)
    add_device(parser)


def record(parser: ArgumentParser, options: Namespace) -> int:
    if find_spec("transformers") is None:
        parser.error("it needs transformers: install ll_ep with the extra [demo]")
    if options.file.exists():
        parser.error(f"{options.file} exists: name a new file")
    if reason := why_unwritable(options.file):
        parser.error(reason)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but there is no GPU: leave it out")
    from .record import run_record

    try:
        return run_record(
            options.model, options.file, options.prompt or PROMPTS, options.tokens, options.device
        )
    except (OSError, ValueError) as error:  # As for a model that is not there.
        parser.error(str(error))


def add_compare(parser: ArgumentParser) -> None:
    """serve a model in vLLM without the flag and with it, and compare the answers and the times"""
    add = parser.add_argument
    parser.usage = "%(prog)s model [options] [flags of vllm serve, for both sides]"
    add("model", help="its name on the hub, or its folder")
    ranks_help = "data-parallel ranks (default: as many as the GPUs allow, and at least 2)"
    add("--ranks", "--data-parallel-size", "-dp", type=positive, help=ranks_help)
    add("--tensor-parallel-size", "-tp", type=positive, default=1, help="as in vLLM")
    add("--pipeline-parallel-size", "-pp", type=positive, default=1, help="as in vLLM")
    add("--single", action="store_true", help="the side without the flag has one data-parallel rank")
    only_help = "more flags for the side with ll_ep, as in --with-flag='--enable-dbo'"
    add("--with-flag", type=shlex.split, default=[], metavar="FLAGS", help=only_help)
    add("--prompt", action="append", help="in place of the built-in ones. It may be repeated")
    add("--long-prompt", type=positive, default=8192, metavar="TOKENS", help="its length" + DEFAULT)
    add("--tokens", type=positive, default=64, help="in each answer" + DEFAULT)
    add(
        "--tie",
        type=positive_float,
        default=TIE,
        help="the most log-probability between tied tokens" + DEFAULT,
    )
    add("--timeout", type=positive_float, default=1800, help="seconds for a server to start" + DEFAULT)
    add("--logs", type=Path, metavar="FOLDER", help="for vLLM's logs (default: a new temporary one)")
    parser.set_defaults(passed_on=[])


def compare(parser: ArgumentParser, options: Namespace) -> int:
    if find_spec("vllm") is None:
        parser.error("it needs vLLM: install that into this environment")
    if any(flag.replace("_", "-").startswith("--ep-backend") for flag in options.passed_on):
        parser.error("it adds --ep-backend to one side itself: leave that out")
    if not all(options.prompt or ()):
        parser.error("--prompt is empty: pass some text")
    tensor, pipeline, gpus = (
        options.tensor_parallel_size,
        options.pipeline_parallel_size,
        torch.cuda.device_count(),
    )
    ranks = options.ranks or max(gpus // (tensor * pipeline), 2)
    shares_gpus = 0 < gpus < ranks * tensor * pipeline
    if shares_gpus and tensor * pipeline > 1:
        parser.error(f"that takes {ranks * tensor * pipeline} GPUs, and there are {gpus}: pass smaller sizes")
    if options.logs:
        try:
            options.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--logs cannot be created: {error}")
    comparison = Comparison(
        options.model,
        Placement(ranks, shares_gpus),
        options.single,
        [
            "--tensor-parallel-size",
            str(tensor),
            "--pipeline-parallel-size",
            str(pipeline),
            *options.passed_on,
        ],
        options.with_flag,
        options.prompt or PROMPTS,
        options.long_prompt,
        options.tokens,
        options.tie,
        options.timeout,
        options.logs,
    )
    return run_compare(comparison)


def add_size(parser: ArgumentParser) -> None:
    """print the GPU memory that a model's traffic needs on each rank, beside DeepEP's"""
    add = parser.add_argument
    add_model(parser)
    add("--ranks", type=positive, nargs="+", default=[8, 16, 32, 64], help="one row for each" + DEFAULT)
    add("--engine", choices=DEFAULT_CAPS, help="print all that this engine's plugin allocates")
    add("--cap", type=positive, help=f"the most tokens per rank (default: the engine's, or {USUAL_CAP})")
    add("--ranks-per-node", type=positive, default=8, help="more than this need staging memory" + DEFAULT)
    add("--shrink", action="store_true", help="with enable_shrink=True")
    add("--json", action="store_true", help="print JSON, in bytes")


def size(parser: ArgumentParser, options: Namespace) -> int:
    with refusals_of(parser):
        cap = options.cap or DEFAULT_CAPS.get(options.engine, USUAL_CAP)
        report = partial(run_engine_size, options.engine) if options.engine else run_size
        return report(
            model_of(options), cap, options.ranks, options.ranks_per_node, options.shrink, options.json
        )


@contextmanager
def refusals_of(parser: ArgumentParser) -> Iterator[None]:
    try:
        yield
    except ValueError as refusal:
        parser.exit(2, f"{parser.prog}: error: {refusal}\n")


class PrintVersion(argparse.Action):
    """argparse's own action needs the version beforehand, which a checkout that is not installed lacks."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        print(f"ll-ep {version('ll_ep')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="ll-ep", description="Expert-parallel dispatch and combine.")
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, dest="command")
    for carry_out, add_options in {
        demo: add_demo,
        doctor: add_doctor,
        bench: add_bench,
        record: add_record,
        compare: add_compare,
        size: add_size,
        run: add_run,
    }.items():
        summary = add_options.__doc__
        # One of vLLM's flags must not pass for the start of one of ours.
        command = commands.add_parser(
            carry_out.__name__, help=summary, description=summary, allow_abbrev=carry_out is not compare
        )
        command.set_defaults(carry_out=partial(carry_out, command))
        add_options(command)
    options, unknown = parser.parse_known_args(arguments)
    if unknown and "passed_on" not in options:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.passed_on = unknown
    return int(options.carry_out(options))
