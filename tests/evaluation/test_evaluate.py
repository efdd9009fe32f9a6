import argparse
import gc
import inspect
import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    D_MODEL,
    FAMILIES,
    HOOK,
    make_identity_sae,
    make_random_sae,
    make_token_ids,
    randn,
)

import hooked_sae as hs
from hooked_sae.cli import main
from hooked_sae.data import open_token_loader
from hooked_sae.evaluation.evaluate import build_splice_edit
from hooked_sae.evaluation.reconstruction import ReconstructionStatistics
from hooked_sae.evaluation.samples import read_sample
from hooked_sae.models.bridge import is_regular_token
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.patched_forward import PatchedForward
from hooked_sae.models.sites import find_site
from hooked_sae.models.unembedding import Unembedding

SITES = [
    ("hook_resid_pre", None),
    ("hook_resid_mid", None),
    ("hook_resid_post", None),
    ("hook_attn_out", None),
    ("hook_mlp_out", None),
    ("mlp.hook_post", None),
    ("attn.hook_z", None),
    ("attn.hook_z", 2),
    ("ln2.hook_normalized", None),
]
FAMILY_SITES = [
    (f, *s) for f in FAMILIES for s in SITES if (f, s[0]) != ("pythia", "hook_resid_mid")
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "site", "head"), FAMILY_SITES)
def test_ce_recovered_is_one_for_identity_and_zero_for_zero_sae(models, family, site, head):
    model, hook = models[family], f"blocks.1.{site}"
    width = find_site(model, hook, head).width
    saes = [make_identity_sae(width, hook, gain, head=head) for gain in (1, 0)]
    identity, zero = hs.evaluate(model, saes, make_token_ids())
    assert abs(identity.ce_zero - identity.ce_clean) > 1e-3
    assert identity.ce_recovered == pytest.approx(1, abs=1e-3)
    assert (identity.fvu, identity.kl, identity.norm_ratio) == pytest.approx((0, 0, 1), abs=1e-6)
    assert zero.ce_recovered == pytest.approx(0, abs=1e-6)


def compute_reference_log_probs(model_directory, tokens, mask, site, edit, layer=1):
    """Apply the splice with only `transformers` and PyTorch hooks."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    model.eval().to(tokens.device)
    base = model.base_model
    block = (base.h if hasattr(base, "h") else base.layers)[layer]

    def apply_edit(x):
        return torch.where(mask[..., None], edit(x), x)

    if site == "hook_resid_pre":
        block.register_forward_pre_hook(lambda _, args: (apply_edit(args[0]), *args[1:]))
    elif site == "hook_resid_post":
        block.register_forward_hook(lambda _, __, out: apply_edit(out))
    else:  # The second half of the block, written out.
        norm = block.ln_2 if hasattr(block, "ln_2") else block.post_attention_layernorm
        inputs = []
        norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        block.register_forward_hook(
            lambda *_: (mid := apply_edit(inputs[0])) + block.mlp(norm(mid))
        )
    with torch.no_grad():
        return model(tokens).logits.double().log_softmax(-1)[:, :-1][mask[:, :-1]]


def check_against_transformers(model, model_directory, tokens, site, sae):
    mask = is_regular_token(model, tokens)
    edits = {
        "ce_clean": lambda x: x,
        "ce_spliced": sae,
        "ce_zero": torch.zeros_like,
        "ce_mean": lambda x: x[mask].mean(0),
    }
    reference = {
        name: compute_reference_log_probs(model_directory, tokens, mask, site, f)
        for name, f in edits.items()
    }
    report = hs.evaluate(model, sae, tokens)
    ce = {name: F.nll_loss(p, tokens[:, 1:][mask[:, :-1]]).item() for name, p in reference.items()}
    assert {name: getattr(report, name) for name in ce} == pytest.approx(ce, abs=1e-3)
    kl = F.kl_div(
        reference["ce_spliced"], reference["ce_clean"], log_target=True, reduction="batchmean"
    )
    assert report.kl == pytest.approx(kl.item(), abs=1e-3)
    for name, base in [("ce_recovered", ce["ce_zero"]), ("ce_recovered_mean", ce["ce_mean"])]:
        expected = (base - ce["ce_spliced"]) / (base - ce["ce_clean"])
        assert getattr(report, name) == pytest.approx(expected, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize(("family", "site"), [c[:2] for c in FAMILY_SITES if "resid" in c[1]])
def test_residual_sites_match_plain_transformers(models, folders, family, site):
    sae = make_random_sae(hook=f"blocks.1.{site}")
    check_against_transformers(models[family], folders[family], make_token_ids(), site, sae)


@pytest.mark.parametrize(
    "name", ["gpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_evaluate_matches_transformers_on_pretrained_models(name):
    model = hs.load_model(name)
    tokens = model.to_tokens("The quick brown fox jumps over the lazy dog.", prepend_bos=True)
    site = "hook_resid_post" if "pythia" in name else "hook_resid_mid"
    sae = make_identity_sae(model.cfg.d_model, f"blocks.1.{site}", gain=0.6)
    check_against_transformers(model, name, tokens, site, sae)
    saes = []
    for site, head in SITES[:-1]:
        if f"blocks.1.{site}" in model.hook_dict:
            width = find_site(model, f"blocks.1.{site}", head).width
            saes += [
                make_identity_sae(width, f"blocks.1.{site}", gain, head=head) for gain in (1, 0)
            ]
    recovered = [report.ce_recovered for report in hs.evaluate(model, saes, tokens)]
    assert recovered == pytest.approx([1, 0] * (len(saes) // 2), abs=5e-3)


def test_transcoder_splices_at_its_target(model):
    """GPT-2's MLP output is linear in its neurons, so a skip alone is a perfect transcoder."""
    out = model.blocks[1].mlp.out.original_component
    width = len(out.weight)
    transcoder = hs.SAE.from_weights(
        W_enc=torch.zeros(width, 4),
        b_enc=torch.zeros(4),
        W_dec=torch.zeros(4, D_MODEL),
        b_dec=out.bias,
        W_skip=out.weight,
        hook="blocks.1.mlp.hook_post",
        target_hook="blocks.1.hook_mlp_out",
    )
    report = hs.evaluate(model, transcoder, make_token_ids())
    assert (report.delta_ce, report.fvu) == pytest.approx((0, 0), abs=1e-5)
    at_target = hs.evaluate(
        model, make_identity_sae(D_MODEL, "blocks.1.hook_mlp_out"), make_token_ids()
    )
    assert report.ce_zero == at_target.ce_zero


def compute_metrics(sae, x, batch):
    stats = ReconstructionStatistics(sae)
    for part in x.split(batch):
        stats.add_batch(part, part)
    return stats.compute_metrics()


@pytest.mark.parametrize("batch", [7, 100, 1000])
def test_reconstruction_metrics_match_float64_at_any_batch_size(batch):
    sae, x = make_random_sae(), randn(1000, D_MODEL) + torch.linspace(0, 2, 1000)[:, None]
    x[50::100] *= 30
    sae64, mask = sae.replace().double().requires_grad_(False), x.norm(dim=1) < 60
    f, error = sae64.encode(x), (sae64(x) - x).square().sum(1)
    variance = x.double().var(0, correction=0).sum()
    expected = {
        "l0": (f > 0).sum(1).double().mean(),
        "mse": error.mean(),
        "fvu": error.mean() / variance,
        "fvu_without_outliers": error[mask].mean() / x[mask].var(0, correction=0).sum(),
        "norm_ratio": sae64(x).norm(dim=1).mean() / x.norm(dim=1).mean(),
        "dense_fraction": ((f > 0).double().mean(0) > 0.1).double().mean(),
    }
    actual = compute_metrics(sae, x, batch)
    assert {n: actual[n] for n in expected} == pytest.approx(
        {n: float(v) for n, v in expected.items()}, rel=1e-4
    )


def test_fvu_is_one_when_predicting_large_mean():
    x = randn(500, D_MODEL) + 100
    metrics = compute_metrics(
        make_identity_sae(D_MODEL, HOOK, gain=0).replace(b_dec=x.mean(0)), x, 64
    )
    assert metrics["fvu"] == pytest.approx(1, abs=1e-5)


def test_evaluate_masks_special_tokens(model):
    tokens, sae = make_token_ids(), make_random_sae(hook="blocks.2.hook_resid_post")
    before = hs.evaluate(model, sae, tokens)
    gain = torch.where(tokens == 0, 1000.0, 1.0)[..., None]
    with model.hooks([("blocks.2.hook_resid_post", lambda x, hook: x * gain[: len(x)])]):
        after = hs.evaluate(model, sae, tokens)
    assert before.tokens == (tokens != 0).sum()
    assert before.ce_tokens == (tokens[:, :-1] != 0).sum()
    for name in ("fvu", "l0", "delta_ce", "norm_ratio"):
        assert getattr(after, name) == pytest.approx(getattr(before, name), rel=1e-4)


def test_kl_is_finite_for_huge_logits(folders):
    model = hs.load_model(folders["pythia"])
    model.unembed.original_component.weight.data *= 1000
    assert 10 < hs.evaluate(model, make_random_sae(), make_token_ids()).kl < math.inf
    assert hs.evaluate(model, make_identity_sae(D_MODEL, HOOK), make_token_ids()).kl == 0


def test_evaluate_is_deterministic_alone_and_in_list(model, texts, trained):
    first = hs.evaluate(model, trained.sae, texts, tokens=1000)
    assert first == hs.evaluate(model, trained.sae, iter(texts), tokens=1000)
    other = make_random_sae(hook="blocks.0.hook_mlp_out")
    assert first == hs.evaluate(model, [other, trained.sae], texts, tokens=1000)[1]


def test_intervals_contain_estimate_and_narrow_with_more_tokens(model, texts, trained):
    small, large = (hs.evaluate(model, trained.sae, texts, tokens=n) for n in (600, 9600))
    for name, (low, high) in large.intervals.items():
        assert low < getattr(large, name) < high
    widths = [report.intervals["kl"][1] - report.intervals["kl"][0] for report in (small, large)]
    assert 2 < widths[0] / widths[1] < 8


@pytest.mark.cpu
def test_evaluate_computes_logits_in_chunks(pythia, texts, monkeypatch):
    sizes, original = [], Unembedding.__call__
    monkeypatch.setattr(
        Unembedding, "__call__", lambda s, x: sizes.append(len(x)) or original(s, x)
    )
    hs.evaluate(pythia, make_identity_sae(128, HOOK), texts, tokens=512)
    assert max(sizes) <= 128 < sum(sizes)


def test_blocks_below_the_hook_are_not_run_for_each_edit(model):
    calls = []
    mlp = model.blocks[0].mlp.original_component
    with mlp.register_forward_hook(lambda _, args, __: calls.append(len(args[0]))):
        saes = [make_random_sae(seed=seed) for seed in range(3)]
        hs.evaluate(model, saes, make_token_ids(rows=20))
    assert calls.count(20) == 2  # Once for the mean and the latents, once for the losses.


def test_evaluate_raises_for_unknown_hook_or_wrong_width(model):
    with pytest.raises(ValueError, match=r"nearest valid ones: blocks\.1\.hook_resid_pre"):
        hs.evaluate(model, make_random_sae(hook="blocks.1.hook_resid_pree"), make_token_ids())
    with pytest.raises(ValueError, match="maps 16 to 16"):
        hs.evaluate(model, make_random_sae(d=16), make_token_ids())


def test_evaluate_retains_no_tensor_per_logit_chunk(model, trained, texts, monkeypatch):
    """Each would pin a freed block in the heap, and memory would grow with the text."""
    calls, live, unembed = itertools.count(), [], Unembedding.__call__

    def count_live_tensors(self, final):
        self.chunk_size = 4
        if next(calls) in (200, 600):
            live.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
        return unembed(self, final)

    monkeypatch.setattr(Unembedding, "__call__", count_live_tensors)
    monkeypatch.setattr(ActivationExtractor, "get_batch_size", lambda self, context: 1)
    hs.evaluate(model, trained.sae, texts, tokens=1500)
    assert live[1] < live[0] + 10


def test_report_warns_of_diverged_sae(model):
    for gain, diverged in ((0.9, False), (20, True)):
        report = hs.evaluate(model, make_identity_sae(D_MODEL, HOOK, gain), make_token_ids())
        assert any("diverged" in line for line in report.warnings) == diverged


def test_edits_read_output_of_earlier_edits(model):
    transcoder = {"hook": "blocks.1.mlp.hook_in", "target_hook": "blocks.1.hook_mlp_out"}
    saes = [
        make_random_sae(hook="blocks.2.hook_resid_post"),
        make_random_sae(**transcoder),
        make_random_sae(),
    ]
    placements, tokens = [resolve_sites(model, sae) for sae in saes], make_token_ids()
    runner = ActivationExtractor(
        model, [*(site for p in placements for site in p.sites), FINAL_SITE], tokens
    )
    (batch,) = open_token_loader(model, tokens).read_first_epoch(999).iter_batches(999, 0)
    with torch.no_grad():
        actual = PatchedForward(runner, batch).compute_final(
            list(map(build_splice_edit, saes, placements))
        )
    with hs.splice(model, saes):
        expected = model.run_with_cache(tokens)[1][FINAL_SITE.name]
    torch.testing.assert_close(actual, batch.scored.gather_values(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_together_equals_plain_hooks(models, folders, family):
    model, tokens = models[family], make_token_ids()
    saes = [make_random_sae(hook=f"blocks.{n}.hook_resid_post", seed=n) for n in (2, 0, 1)]
    mask = is_regular_token(model, tokens)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folders[family]).to(tokens.device)
    blocks = reference.base_model.h if family == "gpt2" else reference.base_model.layers
    for n, sae in zip((2, 0, 1), saes, strict=True):
        blocks[n].register_forward_hook(lambda _, __, x, f=sae: f(x).where(mask[..., None], x))
    with torch.no_grad():
        logits = reference.eval()(tokens).logits[:, :-1][mask[:, :-1]]
    ce = F.cross_entropy(logits.double(), tokens[:, 1:][mask[:, :-1]]).item()

    joint, alone = hs.evaluate(model, saes, tokens, together=True), hs.evaluate(model, saes, tokens)
    assert joint.ce_spliced == pytest.approx(ce, abs=1e-4)
    assert all(abs(report.ce_spliced - ce) > 1e-3 for report in alone)
    for name in ("delta_ce", "l0"):
        assert joint.intervals[name][0] < getattr(joint, name) < joint.intervals[name][1]
    assert joint.l0 == pytest.approx(sum(report.l0 for report in alone))
    assert joint.fvu == pytest.approx(sum(report.fvu for report in alone) / 3)
    assert torch.equal(joint.density, torch.cat([report.density for report in alone]))
    assert "3 SAEs together" in repr(joint)


def test_together_raises_for_shared_site(model):
    sae, tokens = make_random_sae(), make_token_ids()
    assert hs.evaluate(model, [sae], tokens, together=True) == hs.evaluate(model, sae, tokens)
    with pytest.raises(ValueError, match="2 of these SAEs write"):
        hs.evaluate(model, [sae, make_random_sae(seed=1)], tokens, together=True)


def test_eval_command_accepts_sweep_directory(model, folders, texts, tmp_path, capsys):
    saes = {n: make_random_sae(hook=f"blocks.{n % 3}.hook_resid_pre") for n in (0, 2, 10)}
    for number, sae in saes.items():
        sae.save(tmp_path / "sweep" / str(number))
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    command = ["eval", tmp_path / "sweep", "--model", folders["gpt2"], "--data", data]
    for together in (False, True):
        flags = ["--json", "--tokens", "200", *(["--together"] if together else [])]
        assert main([*map(str, command), *flags]) == 0
        printed = [json.loads(line)["kl"] for line in capsys.readouterr().out.splitlines()]
        expected = hs.evaluate(model, list(saes.values()), data, tokens=200, together=together)
        assert printed == pytest.approx([r.kl for r in ([expected] if together else expected)])


def test_baselines_use_subsample_unless_exact(pythia):
    texts = [inspect.getsource(argparse)]
    sae = make_identity_sae(128, "blocks.3.hook_resid_pre", gain=0.8)
    sampled, exact = (
        hs.evaluate(pythia, sae, texts, tokens=6000, exact_baselines=flag) for flag in (False, True)
    )
    assert 2000 < sampled.baseline_tokens < sampled.ce_tokens / 2
    assert f"ablations on {sampled.baseline_tokens:,}" in repr(sampled)
    assert exact.baseline_tokens == exact.ce_tokens
    assert (sampled.delta_ce, sampled.kl, sampled.fvu) == (exact.delta_ce, exact.kl, exact.fvu)
    for name, baseline in [
        ("ce_recovered", sampled.ce_zero),
        ("ce_recovered_mean", sampled.ce_mean),
    ]:
        low, high = sampled.intervals[name]
        assert low < getattr(exact, name) < high
        fraction = (baseline - sampled.ce_spliced) / (baseline - sampled.ce_clean)
        assert getattr(sampled, name) == pytest.approx(fraction)


def test_baseline_with_small_ce_increase_uses_all_sequences(model, texts):
    report = hs.evaluate(model, make_random_sae(hook="blocks.2.hook_attn_out"), texts, tokens=6000)
    assert report.baseline_tokens == report.ce_tokens > 5000


def test_intervals_do_not_narrow_with_repeats_within_passage(model):
    """Each document repeats one row eight times, which adds nothing to what is known."""
    rows, sae = make_token_ids(rows=12)[:, 1:].cpu(), make_random_sae()
    rows[rows == 0] = 1
    widths = []
    for repeat_count in (1, 8):
        documents = [row.tolist() * repeat_count for row in rows]
        text = hs.Text(documents, context=rows.shape[1], bos=False, pack=False)
        low, high = hs.evaluate(model, sae, text).intervals["kl"]
        widths.append(high - low)
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_near_duplicates_share_cluster_across_packed_sequences(model):
    rng, alphabets = random.Random(0), ["ABC", "DEF", "GHI", "JKL"]
    originals = ["".join(rng.choices(alphabet, k=500)) for alphabet in alphabets]
    texts = [text + text[:count] for text in originals for count in range(3)]
    sample = read_sample(open_token_loader(model, texts), 10**6, is_held_out=False)
    clusters = [sample.ids[sample.counted & (sample.origin == c)] for c in set(sample.origin)]
    assert sorted("".join(sorted(set(model.tokenizer.decode(c)))) for c in clusters) == alphabets
