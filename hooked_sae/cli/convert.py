"""`hooked-sae convert`."""

from argparse import ArgumentParser

from hooked_sae.cli import flags
from hooked_sae.sae.files import WRITERS
from hooked_sae.sae.formats.overrides import LoadOverrides
from hooked_sae.sae.module import SAE


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="an SAE's directory, file or Hub repository")
    parser.add_argument("out", help="a new directory")
    parser.add_argument("--subfolder", help="of the directory or repository")
    parser.add_argument("--revision", help="of the repository")
    parser.add_argument("--format", choices=WRITERS, default="hooked_sae", help="to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an SAE that is in out")
    flags.add_fields(parser, LoadOverrides, "settings that the file omits")


def run_command(args: flags.Arguments) -> None:
    out, format, overwrite = (args.pop("out"), args.pop("format"), args.pop("overwrite", False))
    if "hook" in args:
        args["hook"] = flags.parse_hooks(args["hook"])
    SAE.load(**args).save(out, format, overwrite=overwrite)
    print(f"Saved in {out}")
