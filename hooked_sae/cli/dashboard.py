"""`hooked-sae dashboard`."""

from argparse import ArgumentParser
from pathlib import Path

from hooked_sae.analysis.comparison.diff import diff
from hooked_sae.analysis.features.collection import Features
from hooked_sae.analysis.pages import dashboard
from hooked_sae.cli import flags, inputs
from hooked_sae.sae.module import SAE


def add_flags(parser: ArgumentParser) -> None:
    inputs.add_sae_flags(parser)
    parser.add_argument("--examples", type=flags.parse_value, help="top examples for each latent")
    parser.add_argument("--out", default="dashboard.html", help="default: %(default)s")


def run_command(args: flags.Arguments) -> None:
    path, out = args.pop("sae"), Path(args.pop("out")).expanduser()
    dashboard.check_dashboard_path(out)
    sae, text = SAE.load(path), inputs.pop_text(args)
    models = inputs.load_models(args, sae, path)
    features, table = Features(models, sae, text, **args), None
    if isinstance(models, list) and len(sae.widths) == 2 and len(set(sae.widths)) == 1:
        args.pop("examples", None)
        table = diff(models, sae, text, **args)
    print(f"{features}. Saved in {features.dashboard(out, diff=table)}")
