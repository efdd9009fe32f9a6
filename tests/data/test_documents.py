"""The choice of a record's column, and the removal of padding."""

from itertools import count

import numpy as np
import pytest

import hooked_sae as hs
from hooked_sae.data.documents import TokenizedDocument
from hooked_sae.data.text import open_shards
from hooked_sae.models.special_tokens import TokenIds

SPECIAL_TOKENS = TokenIds(vocab_size=100, bos=1, eos=0, pad=0)


def read_documents(source, column=None, special=SPECIAL_TOKENS):
    (shard,) = open_shards(hs.Text(source), None)[0]
    documents = [d for block in shard.parse_blocks(count(), column, False, special) for d in block]
    return [d.ids.tolist() if isinstance(d, TokenizedDocument) else d for d in documents]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "The sky is", "completion": " blue."}, "The sky is blue."),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, "Add.\n\n1, 2\n\n3"),
        ({"instruction": "Count.", "input": "", "output": 3}, "Count.\n\n3"),
        ({"system": "Be brief.", "prompt": "Why?", "response": "So."}, "Be brief.\n\nWhy?\n\nSo."),
        ({"body": "word", "tokens": 50}, "word"),
        ({"doc_id": "a 7", "url": "a.b/c", "story": "word", "score": 0.5}, "word"),
        ({"chat": "yes", "content": "word"}, "word"),
        ({"input_ids": [5, 6], "source": "the web"}, [5, 6]),
    ],
)
def test_record_is_read_from_unambiguous_columns(record, expected):
    assert read_documents([record]) == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("body,tokens\nthe cat,50\n", "the cat"),
        ('input_ids,attention_mask\n"[13, 44, 0]","[1, 1, 0]"\n', [13, 44]),
    ],
)
def test_csv_column_is_chosen_by_type_of_its_cells(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert read_documents(tmp_path / "a.csv") == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": "c_0007", "utterance": "the cat runs"},
        {"title": "Two words", "paragraphs": ["the cat runs", "a dog sings"]},
        {"title": "Two words", "body": {"text": "the cat runs"}},
        {"tokens": ["the", "cat"], "sentence": "the cat"},
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
    ],
)
def test_several_text_columns_raise_with_their_names(record):
    with pytest.raises(ValueError, match="column=") as error:
        read_documents([record])
    assert str(list(record)) in str(error.value)


def test_explicit_column_is_read_without_its_pair():
    assert read_documents([{"prompt": "Why?", "completion": "So."}], "prompt") == ["Why?"]


@pytest.mark.parametrize("pad", [0, 1, 2])
def test_packed_rows_keep_separators_at_their_ends(pad):
    rows = [[pad, pad, 5, 6, 7], [5, pad, 1, 6, pad], [8, 9, 5, pad, pad]]
    assert read_documents(np.array(rows), special=TokenIds(100, 1, 0, pad)) == rows


def test_padding_needs_mask_or_dedicated_token():
    rows = np.array([[0, 0, 5], [5, 6, 0]])
    assert read_documents(rows) == rows.tolist()
    with pytest.warns(UserWarning, match="attention_mask"):
        assert read_documents([[0, 0, 0, 5]]) == [[0, 0, 0, 5]]
    assert read_documents({"input_ids": rows, "attention_mask": rows > 0}) == [[5], [5, 6]]
    assert read_documents(rows, special=TokenIds(100, 1, 2, pad=0)) == [[5], [5, 6]]
