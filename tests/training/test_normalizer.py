import pytest
import torch
from support import make_random_sae, randn

import hooked_sae as hs
from hooked_sae.training.normalizer import Normalizer

ACTIVATIONS = [hs.ReLU(), hs.TopK(5), hs.BatchTopK(5), hs.JumpReLU(5), hs.Gated(5)]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize(("d", "transcoder"), [(12, False), (12, True), (150, False)])
def test_to_raw_preserves_function_and_from_raw_inverts_it(activation, d, transcoder):
    x = (randn(400, d) * torch.logspace(-1, 1, d) * 7 + 3).double()
    y = randn(400, d, seed=1).double() / 7 - 2 if transcoder else x
    settings = {"target_hook": "out", "W_skip": randn(d, d)} if transcoder else {}
    normalized_sae = make_random_sae(
        activation, d, dtype=torch.float64, subtract_b_dec=False, **settings
    )
    normalizer = Normalizer.from_sample(x, y)
    raw_sae = normalizer.to_raw(normalized_sae)
    torch.testing.assert_close(
        raw_sae(x), normalizer.to_raw_output(normalized_sae(normalizer.normalize_input(x)))
    )
    torch.testing.assert_close(raw_sae.W_dec, normalized_sae.W_dec)
    torch.testing.assert_close(normalizer.from_raw(raw_sae).tensors(), normalized_sae.tensors())


def test_estimate_includes_outlier_rows_in_scale():
    x = torch.nn.functional.normalize(randn(1000, 16))
    x[0] *= 100
    normalizer = Normalizer.from_sample(x, x)
    assert normalizer.normalize_target(x).norm(dim=1).mean().item() == pytest.approx(4)
    assert normalizer.normalize_input(x).norm(dim=1).mean().item() == pytest.approx(4)
    assert 4 / normalizer.y_scale.item() == pytest.approx(1.1, abs=0.02)


def test_from_raw_folds_decoder_norms_into_latents():
    x, sae = randn(100, 32), make_random_sae(hs.JumpReLU(5))
    sae.W_dec.data *= torch.linspace(0.2, 5, 96)[:, None]
    normalizer = Normalizer.from_sample(x, x)
    round_tripped = normalizer.to_raw(normalizer.from_raw(sae))
    torch.testing.assert_close(round_tripped(x), sae(x), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(round_tripped.W_dec.norm(dim=1), torch.ones(96))
