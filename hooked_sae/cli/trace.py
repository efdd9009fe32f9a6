"""`hooked-sae trace`."""

from argparse import ArgumentParser
from pathlib import Path

from hooked_sae.analysis.circuits import graph
from hooked_sae.analysis.circuits.layers import Transcoders, find_layers
from hooked_sae.analysis.circuits.logits import resolve_target_ids
from hooked_sae.analysis.circuits.tracing import trace
from hooked_sae.analysis.features.collection import Features
from hooked_sae.analysis.tokens import build_prompt_batch
from hooked_sae.cli import flags, inputs
from hooked_sae.sae.sae_sets import load_saes


def add_flags(parser: ArgumentParser) -> None:
    inputs.add_sae_flags(parser, nargs="+")
    parser.add_argument("--prompt", required=True, help="the text whose next token is explained")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    help_text = "the token to explain; give two for their logit difference"
    parser.add_argument("--target", action="append", help=help_text)
    parser.add_argument("--max-latents", type=flags.parse_value, help="the graph's latent limit")
    help_text = "a .html page (default: graph.html), a .svg or circuit-tracer's .json; repeatable"
    parser.add_argument("--out", action="append", help=help_text)


def run_command(args: flags.Arguments) -> None:
    output_paths = [Path(out).expanduser() for out in args.pop("out", ["graph.html"])]
    for out in output_paths:
        graph.check_graph_path(out)
    paths = args.pop("sae")
    saes = [sae for path in paths for sae in load_saes(path)]
    text = inputs.pop_text(args) if "data" in args else None
    model = inputs.load_single_model(args, saes[0], paths[0])
    prompt, targets = args.pop("prompt"), args.pop("target", [None])
    if args.pop("chat", False):
        prompt = [{"role": "user", "content": prompt}]
    target = targets[0] if len(targets) == 1 else tuple(targets)
    limits = {"max_latents": args.pop("max_latents")} if "max_latents" in args else {}
    transfer = args.pop("transfer", False)
    if text is None and args:
        flag = next(iter(args)).replace("_", "-")
        raise ValueError(f"--{flag} applies to the cards' text, so it needs --data.")
    transcoders: Transcoders = [sae.to(model.cfg.device) for sae in saes]
    if text is not None:
        # Validate the arguments first, because collecting features is slow.
        find_layers(model, saes, transfer)
        resolve_target_ids(model, target)
        build_prompt_batch(model, saes[0], prompt)
        transcoders = [Features(model, sae, text, transfer=transfer, **args) for sae in saes]
    result = trace(model, transcoders, prompt, target, transfer=transfer, **limits)
    print(f"{result}. Saved in {' and '.join(str(result.save(out)) for out in output_paths)}")
