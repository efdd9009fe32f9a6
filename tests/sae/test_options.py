import pytest

import hooked_sae as hs
from hooked_sae.sae.options import parse_number


@pytest.mark.parametrize("activation_class", [hs.TopK, hs.BatchTopK])
@pytest.mark.parametrize("k", [None, "8", 0, 2.5, True])
def test_topk_raises_on_invalid_k(activation_class, k):
    with pytest.raises(
        ValueError, match=f"{activation_class.__name__}'s k must be a positive whole number"
    ):
        activation_class(k)


def test_none_is_valid_only_for_optional_fields():
    assert hs.ReLU(l0=None).l0 is None
    with pytest.raises(ValueError, match="GhostGrads's weight must be a positive number, not None"):
        hs.GhostGrads(weight=None)


def test_parse_number_accepts_suffixes():
    expected = {"5M": 5_000_000, "1.1m": 1_100_000, "2B": 2 * 10**9, "5_000": 5000, "5e3": 5000}
    for text, number in (expected | {"3e-4": 3e-4, ".5k": 500, "-1": -1}).items():
        assert parse_number(text) == number and type(parse_number(text)) is type(number)
    for text in ("", "M", "5MB", "1,5", "nan", "gpt2", "1e99999"):
        with pytest.raises(ValueError, match="not a number such as"):
            parse_number(text)
