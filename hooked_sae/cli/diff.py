"""`hooked-sae diff`."""

from argparse import ArgumentParser

from hooked_sae.analysis.comparison.diff import diff
from hooked_sae.cli import flags, inputs
from hooked_sae.sae.module import SAE


def add_flags(parser: ArgumentParser) -> None:
    inputs.add_sae_flags(parser)
    parser.add_argument("--csv", action="store_true", help="print every latent's row as CSV")


def run_command(args: flags.Arguments) -> None:
    path, as_csv = args.pop("sae"), args.pop("csv", False)
    sae, text = SAE.load(path), inputs.pop_text(args)
    table = diff(inputs.load_models(args, sae, path), sae, text, **args)
    if as_csv:
        print(table.to_csv(), end="")
        return
    exclusive = table.dropna(subset="only_in").sort_values("density", ascending=False)
    if len(exclusive):
        print(exclusive.to_string(float_format="{:.3g}".format))
    for source, hook in enumerate(sae.reads):
        print(f"Only in {hook}: {(exclusive['only_in'] == source).sum():,} of {len(table):,}")
