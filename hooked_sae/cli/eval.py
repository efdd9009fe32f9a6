"""`hooked-sae eval`, for SAEs or a sweep's directory."""

import json
from argparse import ArgumentParser

from hooked_sae.cli import flags, inputs
from hooked_sae.evaluation.evaluate import evaluate
from hooked_sae.evaluation.report import Report
from hooked_sae.sae.sae_sets import load_saes


def add_flags(parser: ArgumentParser) -> None:
    inputs.add_sae_flags(parser, nargs="+")
    parser.add_argument("--ce-tokens", type=flags.parse_value, help="fewer tokens for CE and KL")
    parser.add_argument("--exact-baselines", action="store_true", help="ablate on every CE token")
    parser.add_argument("--together", action="store_true", help="splice all SAEs into one pass")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each SAE")


def run_command(args: flags.Arguments) -> None:
    paths, as_json = args.pop("sae"), args.pop("json", False)
    saes, text = [sae for path in paths for sae in load_saes(path)], inputs.pop_text(args)
    model = inputs.load_models(args, saes[0], paths[0])
    result = evaluate(model, saes, text, **args)
    reports = [result] if isinstance(result, Report) else result
    if as_json:
        print("\n".join(json.dumps(report.to_dict()) for report in reports))
    else:
        print(reports[0] if len(reports) == 1 else reports)
