"""The commands and their flags. Torch is imported only once a command needs it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from firstlight.cli.errors import UsageError
from firstlight.cli.scripts import Script, say, summarize


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    description = "A drop-in compiler for PyTorch."
    parser = _Parser(prog="firstlight", description=description, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[Any], int]) -> argparse.ArgumentParser:
        text = action.__doc__
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    run, check = command("run", _run), command("check", _check)
    profile = command("profile", _profile)
    profile.add_argument(
        "--out",
        type=Path,
        default=Path("firstlight-profile"),
        metavar="DIR",
        help="the folder to write to (default: %(default)s)",
    )
    for each, flags in ((run, ""), (check, ""), (profile, " [--out DIR]")):
        each.usage = f"%(prog)s [-h]{flags} (SCRIPT | -m MODULE) [ARG ...]"
        each.add_argument("-m", action="store_true", help="run a module, as python -m does")
        each.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command("cache", _cache).add_argument("task", choices=("info", "clear"))
    command("demo", _demo).add_argument(
        "--built-in", action="store_true", help="use a model that needs no download"
    )
    return parser


def _script(args: argparse.Namespace) -> Script:
    if not args.program:
        raise UsageError(f"name the {'module' if args.m else 'script'} to run")
    return Script(args.program[0], args.program[1:], args.m)


def _run(args: argparse.Namespace) -> int:
    """Run a script with firstlight in place of torch.compile."""
    status = _script(args).run()
    summarize()
    return status


def _check(args: argparse.Namespace) -> int:
    """Run a script, and compare each replay with the same graph on ATen."""
    checker: Any = None

    def prepare() -> None:
        from firstlight.report.checking import Checker
        from firstlight.runtime import build

        nonlocal checker
        checker = build.watcher = Checker(say)

    status = _script(args).run(prepare)
    if checker is None or not checker.runs:
        say("nothing was checked: no compiled kernel ran")
        return status or 1
    say(f"replays checked {checker.runs}, different from ATen {checker.differences}")
    return status or int(checker.differences > 0)


def _profile(args: argparse.Namespace) -> int:
    """Run a script, and write a report, a flame graph and a trace of its compiles."""
    from firstlight.cli import profiling

    return profiling.run(_script(args), args.out)


def _cache(args: argparse.Namespace) -> int:
    """Show or empty the cache of kernels on disk."""
    from firstlight.backends import disk_cache

    try:
        entries, size = disk_cache.usage()
        if args.task == "clear":
            disk_cache.clear()
    except OSError as error:
        raise UsageError(str(error)) from error
    amount = f"{entries:,} {'entry' if entries == 1 else 'entries'}, {size / 2**20:.2f} MiB"
    if args.task == "clear":
        print(f"{disk_cache.directory()}: removed {amount}")
    else:
        print(f"{disk_cache.directory()}: {amount} of at most {disk_cache.MAX_BYTES >> 20} MiB")
    return 0


def _demo(args: argparse.Namespace) -> int:
    """Compile a pretrained model, check it against eager, and time both."""
    from firstlight.cli import demo

    return demo.run(args.built_in)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.action(args)
    except UsageError as error:
        print(f"firstlight {args.command}: {error}", file=sys.stderr)
        return 2
