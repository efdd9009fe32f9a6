import json

import pytest
import support
import torch
from support import D_MODEL, HOOK, make_random_sae, randn

import hooked_sae as hs
from hooked_sae.evaluation.reconstruction import compute_reconstruction
from hooked_sae.sae.hook import Hook
from hooked_sae.sae.provenance import Provenance

ACTIVATIONS = [hs.ReLU(), hs.TopK(4), hs.BatchTopK(4), hs.JumpReLU(), hs.Gated()]
NORMS = ["layer_norm", "constant_norm"]


@pytest.mark.parametrize("normalize", [None, *NORMS])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_sparse_and_dense_paths_match(activation, normalize):
    sae, x = make_random_sae(activation, normalize=normalize), 5 * randn(4, 50, D_MODEL) + 2
    latents, output = (
        sae.compute_latents(x.flatten(0, 1)),
        compute_reconstruction(sae, x.flatten(0, 1)),
    )
    torch.testing.assert_close(latents.to_dense().view(4, 50, -1), sae.encode(x))
    torch.testing.assert_close(output.view_as(x), sae(x), atol=1e-4, rtol=1e-5)
    assert torch.equal(
        sae.encode(x) @ sae.W_dec * sae.compute_gain(x) + sae.compute_offset(x), sae(x)
    )
    torch.testing.assert_close(sae(x[0, 0]), sae(x)[0, 0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("normalize", NORMS)
def test_normalize_makes_latents_scale_invariant(normalize):
    sae, x = make_random_sae(normalize=normalize), randn(9, D_MODEL)
    sizes = torch.arange(1.0, 10)[:, None]
    torch.testing.assert_close(sae.encode(sizes * x), sae.encode(x), atol=1e-4, rtol=0)
    torch.testing.assert_close(sae(sizes * x) / sizes, sae(x), atol=2e-4, rtol=0)
    assert sae(torch.zeros(D_MODEL)).isfinite().all()
    with pytest.raises(ValueError, match=r"decode\(f, x\)"):
        sae.decode(sae.encode(x))


@pytest.mark.parametrize("normalize", NORMS)
def test_splicing_normalized_identity_preserves_logits(normalize, model):
    sae, tokens = (
        support.make_identity_sae(D_MODEL, HOOK, normalize=normalize),
        support.make_token_ids(),
    )
    report = hs.evaluate(model, sae, tokens)
    assert report.fvu < 1e-8 and abs(report.delta_ce) < 1e-4
    with hs.splice(model, sae):
        spliced = model(tokens)
    torch.testing.assert_close(spliced, model(tokens), atol=1e-3, rtol=0)


def test_from_weights_and_replace_copy_tensors():
    W_enc = randn(D_MODEL, 96)
    sae = make_random_sae(W_enc=W_enc)
    copy = sae.replace(hook="other")
    sae.W_enc.data.zero_()
    assert torch.equal(copy.W_enc, W_enc) and W_enc.all() and copy.hook == "other"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"W_dec": randn(D_MODEL, 96)}, r"W_dec has shape \[32, 96\].*needs \[96, 32\]"),
        ({"threshold": randn(96)}, "takes the tensors"),
        ({"activation": hs.TopK(97)}, "more active latents"),
        ({"normalize": "batch_norm"}, "normalize must be one of"),
        ({"normalize": "layer_norm", "target_hook": HOOK}, "transcoder cannot"),
    ],
)
def test_from_weights_raises_on_invalid_arguments(settings, cause):
    with pytest.raises(ValueError, match=cause):
        make_random_sae(**settings)


def test_forward_raises_on_wrong_width():
    with pytest.raises(ValueError, match=r"takes \[\.\.\., 32\]"):
        make_random_sae()(randn(3, 4, 8))


def test_hook_properties_derive_from_reads_and_writes(tmp_path):
    plain, transcoder = make_random_sae(head=1), make_random_sae(target_hook="b")
    assert plain.reads == plain.writes == (Hook(HOOK, 1),) and plain.target_hook is None
    assert (transcoder.reads, transcoder.writes) == ((Hook(HOOK),), (Hook("b"),))
    make_random_sae(hook=["a", "b"]).save(tmp_path)
    crosscoder = hs.SAE.load(tmp_path)
    assert crosscoder.writes == (Hook("a"), Hook("b")) and crosscoder.site == "a + b"
    with pytest.raises(ValueError, match=r"reads 2 sites, not one: see sae\.reads"):
        _ = crosscoder.hook
    with pytest.raises(ValueError, match="cannot express several sites"):
        crosscoder.save(tmp_path / "export", "saelens")


def test_provenance_round_trips_through_json(trained):
    origin = trained.sae.origin
    assert origin.training.tokens == trained.tokens and origin.model.fingerprints
    assert Provenance.from_dict(json.loads(json.dumps(origin.to_dict()))) == origin
    assert Provenance().to_dict() == {} and make_random_sae().origin == Provenance()
