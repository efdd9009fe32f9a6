import pytest
import torch
import torch.nn.functional as F
from support import (
    CONTEXT,
    FAST_SETTINGS,
    HOOK,
    has_same_weights,
    make_corpus,
    make_random_sae,
    make_token_ids,
)

import hooked_sae as hs
from hooked_sae.data.windows import DataShard
from hooked_sae.models.bridge import is_regular_token
from hooked_sae.training.data_source import ModelDataSource
from hooked_sae.training.kl_objective import KLLoss, SequenceLoader
from hooked_sae.training.sae_trainer import SAETrainer
from hooked_sae.training.settings import Settings


@pytest.mark.parametrize("hook", [HOOK, "blocks.1.hook_resid_mid", "blocks.0.hook_mlp_out"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_kl_and_gradient_match_spliced_bridge(models, family, hook):
    model, sae, token_ids = models[family], make_random_sae(hook=hook), make_token_ids(4)
    settings = Settings(tokens=1, batch_size=128, eval_data=token_ids)
    source = ModelDataSource(model, token_ids, [hs.Recipe(hook)], settings, DataShard(0, 1))
    loss = KLLoss(source)
    token_count = int(is_regular_token(model, token_ids).sum())
    loader = SequenceLoader(source.token_loader, 64, loss, source.device)
    loader.load_state_dict(loader.state_dict() | {"surplus": 64 - token_count})
    (x,) = next(loader).values()
    assert len(x) == token_count and len(loss.patched_forwards) == 2
    actual = loss(sae(x))

    scored = is_regular_token(model, token_ids)[:, :-1]
    clean = model(token_ids).detach()[:, :-1][scored].log_softmax(-1)
    with hs.splice(model, sae):
        spliced = model(token_ids)[:, :-1][scored].log_softmax(-1)
    expected = F.kl_div(spliced, clean, log_target=True, reduction="batchmean")
    torch.testing.assert_close(actual, expected)
    grads = [torch.autograd.grad(kl, list(sae.parameters())) for kl in (actual, expected)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


def test_finetune_lowers_kl_at_equal_l0_without_side_effects(model, texts, trained):
    original = trained.sae.replace()
    run = hs.finetune(model, trained.sae, texts, tokens=30_000, progress=False, eval_tokens=2000)
    assert run.report.kl < 0.9 * trained.report.kl
    assert run.report.l0 == pytest.approx(trained.report.l0, rel=0.05)
    assert has_same_weights(original, trained.sae)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("roles", [["assistant"], None])
def test_finetune_trains_on_requested_token_count(models, roles, monkeypatch):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": f"{n} " * 9}]
        for n, text in enumerate(make_corpus(100))
    ]
    counts, step = [], SAETrainer.step
    monkeypatch.setattr(
        SAETrainer, "step", lambda self, x, *rest: counts.append(len(x)) or step(self, x, *rest)
    )
    data, options = hs.Text(chats, roles=roles), {"tokens": 256, "batch_size": 128}
    run = hs.finetune(
        models["llama"], make_random_sae(hs.TopK(4)), data, **options, **FAST_SETTINGS
    )
    assert run.tokens == 256 <= sum(counts) < 256 + CONTEXT


def test_finetune_keeps_measured_l0_without_target(model, texts):
    sae = make_random_sae()
    l0 = hs.evaluate(model, sae, texts, ce_tokens=1).l0
    tuned = hs.finetune(model, sae, texts, tokens=20_000, **FAST_SETTINGS).sae
    assert hs.evaluate(model, tuned, texts, ce_tokens=1).l0 == pytest.approx(l0, rel=0.1)
