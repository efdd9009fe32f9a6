"""The effect of 20% more training on SAEs from hooked_sae and SAELens, on pythia-14m.

python experiments/carrying_on.py TRAIN VALID OUTPUT_DIRECTORY

The initial SAEs are cached in OUTPUT_DIRECTORY.
"""

import argparse
from itertools import cycle, islice
from pathlib import Path

import torch

import hooked_sae as hs

MODEL, HOOK, D_SAE = "EleutherAI/pythia-14m", "blocks.3.hook_resid_pre", 1024
TOKENS, BATCH_SIZE = 1_000_000, 512
MINIMAL_EVALUATION = {"eval_tokens": 256, "eval_every": 0, "progress": False}
ACTIVATION_TYPES = [hs.ReLU, hs.TopK, hs.BatchTopK, hs.JumpReLU, hs.Gated]


def train_hooked_sae(model, text, output_directory):
    if not output_directory.exists():
        recipes = [
            hs.Recipe(HOOK, D_SAE, activation_type(32)) for activation_type in ACTIVATION_TYPES
        ]
        hs.train(model, text, recipes, tokens=TOKENS, out=output_directory, **MINIMAL_EVALUATION)
    return [hs.SAE.load(output_directory / str(index)) for index in range(len(ACTIVATION_TYPES))]


def train_saelens(model, text, output_directory):
    """Use SAELens's trainer, which leaves non-unit decoder norms and records no target L0."""
    import sae_lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    jump_relu_options = {
        "l0_coefficient": 0.2,
        "jumprelu_bandwidth": 0.2,
        "jumprelu_init_threshold": 0.4,
    }
    configs = [
        (sae_lens.StandardTrainingSAEConfig, {"l1_coefficient": 1.0}),
        (sae_lens.TopKTrainingSAEConfig, {"k": 48, "rescale_acts_by_decoder_norm": False}),
        (sae_lens.BatchTopKTrainingSAEConfig, {"k": 48}),
        (sae_lens.JumpReLUTrainingSAEConfig, jump_relu_options),
        (sae_lens.GatedTrainingSAEConfig, {"l1_coefficient": 1.0}),
    ]
    step_count = TOKENS // BATCH_SIZE
    if not output_directory.exists():
        batches = list(islice(hs.ActivationBuffer(model, text, HOOK, BATCH_SIZE), step_count))
        trainer_config = SAETrainerConfig(
            TOKENS,
            BATCH_SIZE,
            lr=3e-3,
            lr_end=0.0,
            lr_decay_steps=step_count // 5,
            device=str(model.cfg.device),
        )
        for index, (config_type, config_options) in enumerate(configs):
            torch.manual_seed(0)
            config = config_type(
                128, D_SAE, normalize_activations="expected_average_only_in", **config_options
            )
            config.metadata.prepend_bos = True
            sae = sae_lens.TrainingSAE.from_dict(config.to_dict()).to(model.cfg.device)
            SAETrainer(trainer_config, sae, cycle(batches)).fit()
            sae.save_inference_model(output_directory / str(index))
    return [
        hs.SAE.load(output_directory / str(i), hook=HOOK, processing=[])
        for i in range(len(ACTIVATION_TYPES))
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "output_directory"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    model = hs.load_model(MODEL)
    print("| Trained by | Activation | delta CE | L0 | Median cosine |\n|---|---|---|---|---|")
    for name, train_saes in {"hooked_sae": train_hooked_sae, "SAELens": train_saelens}.items():
        initial_saes = train_saes(model, arguments.train, arguments.output_directory / name)
        recipes = [hs.Recipe(HOOK, start_from=sae) for sae in initial_saes]
        final_saes = hs.train(
            model, arguments.train, recipes, tokens=TOKENS // 5, **MINIMAL_EVALUATION
        ).saes
        reports = hs.evaluate(
            model, initial_saes + final_saes, arguments.valid, tokens=50_000, ce_tokens=16_384
        )
        for i, activation_type in enumerate(ACTIVATION_TYPES):
            before, after = reports[i], reports[len(ACTIVATION_TYPES) + i]
            cosine = torch.cosine_similarity(
                initial_saes[i].W_dec.cpu(), final_saes[i].W_dec.cpu()
            ).median()
            print(
                f"| {name} | {activation_type.__name__} "
                f"| {before.delta_ce:.3f} to {after.delta_ce:.3f} "
                f"| {before.l0:.1f} to {after.l0:.1f} | {cosine:.3f} |",
                flush=True,
            )
