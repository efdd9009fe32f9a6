"""`hooked-sae demo`."""

import sysconfig
from argparse import ArgumentParser
from pathlib import Path

from hooked_sae.cli import flags
from hooked_sae.cli.train import print_run
from hooked_sae.models.bridge import load_model
from hooked_sae.sae.activations import ReLU
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.train import train

_MODEL, _HOOK = "EleutherAI/pythia-14m", "blocks.3.hook_resid_pre"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=flags.parse_value, default="500k", help="default: %(default)s"
    )
    parser.add_argument("--out", default="demo-sae", help="default: %(default)s")


def run_command(args: flags.Arguments) -> None:
    stdlib = Path(sysconfig.get_path("stdlib"))
    files = sorted([*stdlib.glob("*.py"), *stdlib.glob("*/*.py")])
    files = [f for f in files if f.parent.name not in ("test", "site-packages", "encodings")]
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in files]
    recipes = [Recipe(_HOOK), Recipe(_HOOK, activation=ReLU(l0=32))]
    print_run(train(load_model(_MODEL), texts, recipes, **args), args["out"])
