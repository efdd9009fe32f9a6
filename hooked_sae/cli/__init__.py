"""The command line. Each command is a module with `add_flags` and `run_command`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import hooked_sae

COMMANDS = {
    "demo": "Train two SAEs on pythia-14m over Python's standard library, and save them.",
    "train": "Train SAEs. Repeat a recipe's flag to sweep over it; repeat the command to resume.",
    "eval": "Measure saved SAEs, or a sweep's directory, on some text.",
    "dashboard": "Collect every latent's examples, and write them as one HTML file.",
    "diff": "List the latents of a crosscoder that only one of its two models has.",
    "trace": "Build a prompt's attribution graph from transcoders, as HTML, SVG or JSON.",
    "convert": "Read an SAE in any known format, and write it in this or another library's.",
}
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, RuntimeError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = vars(_build_parser(argv[:1]).parse_args(argv))
    try:
        args.pop("run")(args)
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupt}", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        from hooked_sae.io.sanitize import escape_unprintable

        for line in "\n".join([f"error: {error}", *getattr(error, "__notes__", ())]).split("\n"):
            print(escape_unprintable(line), file=sys.stderr)
        return 1
    return 0


def _build_parser(selected_commands: Sequence[str]) -> argparse.ArgumentParser:
    """Import only the selected command, so that --help and --version return quickly."""
    parser = argparse.ArgumentParser(prog="hooked-sae", description=hooked_sae.__doc__)
    parser.add_argument("--version", action="version", version=hooked_sae.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, help_text in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=help_text, description=help_text, argument_default=argparse.SUPPRESS
        )
        if name in selected_commands:
            command = import_module(f"{__name__}.{name}")
            command.add_flags(subparser)
            subparser.set_defaults(run=command.run_command)
    return parser
