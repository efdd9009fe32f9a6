"""Chats with tools and reasoning, checked against `apply_chat_template`."""

import datetime
import json
import re
import warnings
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
from support import FAST_SETTINGS, HOOK, make_corpus, make_random_sae

import hooked_sae as hs
from hooked_sae.analysis.tokens import build_prompt_batch
from hooked_sae.data import chat_template, open_loader_for_saes, open_token_loader
from hooked_sae.data.chats import parse_cell, read_chat
from hooked_sae.data.documents import to_bytes

# As in published reasoning templates, the text around a message depends on the message.
TEMPLATE = """\
{%- if tools %}{{ '<start>tools\n' ~ (tools | tojson) ~ '<end>\n' }}{% endif %}
{%- if effort is defined %}{{ 'effort: ' ~ effort ~ '\n' }}{% endif %}
{%- for m in messages %}
  {%- set content = m.content if m.content is string else '' %}
  {%- if m.role == 'assistant' %}
    {%- set reasoning = m.reasoning_content | default('') %}
    {%- if '</think>' in content %}
      {%- set reasoning = content.split('</think>')[0].split('<think>')[-1] | trim %}
      {%- set content = content.split('</think>')[-1] | trim %}
    {%- endif %}
    {{- '<start>assistant\n' }}
    {%- generation %}
    {%- if reasoning %}{{ '<think>\n' ~ reasoning ~ '\n</think>\n' }}{% endif %}
    {{- content }}
    {%- for call in m.tool_calls %}
      {{- ('\n' if content else '') ~ '<call>' ~ call.function.name }}
      {%- for k, v in call.function.arguments.items() %} {{ k }}={{ v | tojson }}{% endfor %}
      {{- '</call>' }}
    {%- endfor %}
    {%- endgeneration %}
    {{- '<end>\n' }}
  {%- elif m.role in ['system', 'user', 'tool'] and content %}
    {{- '<start>' ~ m.role ~ '\n' ~ content ~ '<end>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"""
UNTAGGED_TEMPLATE = re.sub(r"\{%- (end)?generation %\}", "", TEMPLATE)
PLAIN_TEMPLATE = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"


def make_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def make_tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


USER, ANSWER = make_turn("user", "the cat?"), make_turn("assistant", "a dog sings")
CALL = make_turn("assistant", "", tool_calls=[make_call("tide", port="Leith")])
RESULT = make_turn("tool", '{"height": 4}')
SHAPES = {
    "plain": [USER, ANSWER, USER, make_turn("assistant", "<b>assistant</b>")],
    "system": [make_turn("system", "be brief"), USER, ANSWER],
    "empty": [make_turn("system", ""), USER, make_turn("assistant", ""), USER, ANSWER],
    "inline reasoning": [USER, make_turn("assistant", "<think> hm </think>\n\nyes"), USER, ANSWER],
    "reasoning field": [USER, ANSWER | {"reasoning_content": "a bird runs"}],
    "tool call": [USER, CALL | {"content": "<think>\n</think>"}],
    "tool result": [USER, CALL | {"content": None}, RESULT, CALL | ANSWER, RESULT, ANSWER],
}


@pytest.fixture(scope="module")
def chat_model(folders):
    model = hs.load_model(folders["llama"])
    model.cfg.n_ctx = 1024  # Rotary embeddings have no weights that limit it.
    return model


@pytest.fixture(autouse=True)
def reset_template(chat_model):
    chat_model.tokenizer.chat_template = UNTAGGED_TEMPLATE


def read_sequences(model, data, **options):
    loader = open_token_loader(model, hs.Text(data, **options))
    sequences = loader.sequence_builder.build_sequences(loader.corpus.first_window.documents)
    return [sequences[[index]] for index in range(len(sequences))]


def read_ids(model, data, **options):
    return [sequence.ids.tolist() for sequence in read_sequences(model, data, **options)]


def encode_chat(model, messages, **options):
    return model.tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("template", [TEMPLATE, UNTAGGED_TEMPLATE], ids=["tagged", "untagged"])
@pytest.mark.parametrize("shape", SHAPES)
def test_assistant_mask_matches_transformers(chat_model, template, shape):
    chat_model.tokenizer.chat_template = template
    (sequence,) = read_sequences(chat_model, [SHAPES[shape]], roles=["assistant"])
    expected = chat_model.tokenizer.apply_chat_template(
        SHAPES[shape], chat_template=TEMPLATE, return_assistant_tokens_mask=True
    )
    assert sequence.ids.tolist() == expected["input_ids"]
    assert sequence.counted.tolist() == expected["assistant_masks"]


def test_generation_block_defines_assistant_tokens_only(chat_model):
    chat_model.tokenizer.chat_template = TEMPLATE.replace("{{- content }}", "{{- content }}!")
    (sequence,) = read_sequences(chat_model, [[USER, ANSWER]], roles=["assistant", "user"])
    assert chat_model.tokenizer.decode(sequence.ids[sequence.counted]) == "the cat?a dog sings!"


def test_tool_result_inside_assistant_turn_is_masked(chat_model):
    chat_model.tokenizer.chat_template = (
        "{% for m in messages if m.role != 'tool' %}<start>{% for call in m.tool_calls %}"
        "{{ call.function.name }}<end>{{ messages[2].content if messages[2] }}<end>{% endfor %}"
        "{{ m.content }}<end>{% endfor %}"
    )
    (sequence,) = read_sequences(chat_model, [[USER, CALL | ANSWER, RESULT]], roles=["assistant"])
    assert RESULT["content"] in chat_model.tokenizer.decode(sequence.ids)
    assert chat_model.tokenizer.decode(sequence.ids[sequence.counted]) == "tidea dog sings"


def test_records_have_same_ids_in_every_container(chat_model, tmp_path):
    other_call = make_turn("assistant", None, tool_calls=[make_call("moon", day=3)])
    records = [
        {"messages": [USER, CALL, RESULT, ANSWER], "tools": [make_tool("tide", "port")]},
        {"messages": [USER, other_call], "tools": [make_tool("moon", "day")]},
        {"messages": [USER, ANSWER], "chat_template_kwargs": {"effort": "low"}},
    ]
    expected = [
        encode_chat(chat_model, r["messages"], tools=r.get("tools"), **options)
        for r, options in zip(records, [{}, {}, {"effort": "low"}], strict=True)
    ]
    frame = pd.DataFrame(records)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    sources = [
        records,
        frame,
        pd.read_parquet(tmp_path / "a.parquet"),
        datasets.Dataset.from_pandas(frame),
        [{key: json.dumps(value) for key, value in record.items()} for record in records],
        *(tmp_path / name for name in ("a.jsonl", "a.parquet", "a.csv")),
    ]
    for source in sources:
        assert read_ids(chat_model, source) == expected, source
    assert read_ids(chat_model, tmp_path / "a.parquet", column="messages") == expected
    prompts = [build_prompt_batch(chat_model, make_random_sae(), r).ids[0] for r in records]
    assert [ids.tolist() for ids in prompts] == expected


def test_hash_covers_every_part_of_record():
    chat = [USER, CALL]
    records = [
        (chat, {}),
        (chat, {"tools": [make_tool("tide", "port")]}),
        (chat, {"tools": [make_tool("tide", "day")]}),
        (chat, {"chat_template_kwargs": {"effort": 1}}),
        (chat, {"chat_template_kwargs": {"effort": 2}}),
        (chat, {"system": "be brief"}),
        ([USER, CALL | {"reasoning_content": "hm"}], {}),
        *(([USER, CALL | {"tool_calls": [make_call("tide", day=n)]}], {}) for n in (1, 2)),
    ]
    assert len({to_bytes(read_chat(*record)) for record in records}) == len(records)


def test_role_spellings_are_translated_in_data_prompts_and_roles(chat_model):
    turns = {
        "human": USER["content"],
        "function_call": json.dumps(CALL["tool_calls"][0]["function"]),
        "observation": RESULT["content"],
        "gpt": ANSWER["content"],
    }
    chat = [{"from": role, "value": content} for role, content in turns.items()]
    expected = encode_chat(chat_model, [make_turn("system", "hi"), USER, CALL, RESULT, ANSWER])
    assert read_ids(chat_model, [{"conversations": chat, "system": "hi"}]) == [expected]
    prompt = [make_turn("Developer", "hi"), *chat]
    sae = make_random_sae(provenance={"data": {"roles": ["observation"]}})
    batch = build_prompt_batch(chat_model, sae, prompt)
    assert batch.ids.tolist() == [expected]
    assert chat_model.tokenizer.decode(batch.ids[batch.counted.mask]) == RESULT["content"]
    (sequence,) = read_sequences(chat_model, [chat], roles=["human"])
    assert chat_model.tokenizer.decode(sequence.ids[sequence.counted]) == USER["content"]


def test_role_that_template_names_is_kept(chat_model):
    chat_model.tokenizer.chat_template = UNTAGGED_TEMPLATE.replace("'tool'", "'developer'")
    chat = [make_turn("developer", "hi"), USER]
    assert read_ids(chat_model, [chat]) == [encode_chat(chat_model, chat)]


def test_unknown_role_that_template_omits_raises(chat_model):
    with pytest.raises(ValueError, match=r"row 1: .* omits turns with the role 'narrator'"):
        read_ids(chat_model, [[USER, ANSWER], [USER, make_turn("narrator", "a"), ANSWER]])


def test_parts_that_template_omits_are_named_in_warnings(chat_model):
    chat_model.tokenizer.chat_template = PLAIN_TEMPLATE
    chat, tools = [USER, CALL | {"reasoning_content": "hm"}], [make_tool("tide", "port")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        ids = read_ids(chat_model, [{"messages": chat, "tools": tools}] * 2)
    assert ids == [encode_chat(chat_model, chat)] * 2
    names = [re.search(r"omits \w+ '(\w+)'", str(warning.message))[1] for warning in caught]
    assert names == ["reasoning_content", "tool_calls", "tools"]


def test_content_parts_are_joined_only_if_template_needs_string(chat_model):
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "cat?"}]
    chat = [make_turn("user", parts)]
    for template in (UNTAGGED_TEMPLATE, PLAIN_TEMPLATE):
        chat_model.tokenizer.chat_template = template
        assert read_ids(chat_model, [chat]) == [encode_chat(chat_model, [USER])]
    joined = "m.content | map(attribute='text') | join('|')"
    chat_model.tokenizer.chat_template = PLAIN_TEMPLATE.replace("m.content", joined)
    assert read_ids(chat_model, [chat]) == [encode_chat(chat_model, chat)]


def test_arguments_as_json_text_are_parsed_if_template_needs_mapping(chat_model):
    call = {
        "role": "assistant",
        "function_call": {"name": "tide", "arguments": '{"port": "Leith"}'},
    }
    assert read_ids(chat_model, [[USER, call]]) == [encode_chat(chat_model, [USER, CALL])]


def test_prompt_and_completion_form_one_chat(chat_model):
    expected = [encode_chat(chat_model, [USER, ANSWER])]
    assert read_ids(chat_model, [{"prompt": [USER], "completion": [ANSWER]}]) == expected
    assert read_ids(chat_model, [{"prompt": [USER], "completion": ANSWER["content"]}]) == expected
    record = {"instruction": USER["content"], "input": "", "output": ANSWER["content"]}
    assert read_ids(chat_model, [record], roles=["assistant"]) == expected


def test_template_date_is_recorded_and_reused(chat_model, monkeypatch, tmp_path):
    def set_today(day):
        class FixedDate(datetime.date):
            today = classmethod(lambda cls: cls(2031, 3, day))

        monkeypatch.setattr(chat_template, "datetime", SimpleNamespace(date=FixedDate))

    def train_sae():
        return hs.train(chat_model, chats, HOOK, tokens=256, out=tmp_path, **FAST_SETTINGS)

    chat_model.tokenizer.chat_template = '{{ strftime_now("%d %b %Y") }}' + PLAIN_TEMPLATE
    chats = [[make_turn("user", text[:40])] for text in make_corpus(30)]
    assert read_ids(chat_model, chats[:1]) == [encode_chat(chat_model, chats[0])]
    set_today(4)
    run = train_sae()
    set_today(5)
    assert run.sae.origin.rule.date == "2031-03-04"
    assert train_sae().report == run.report
    sequences = open_loader_for_saes(chat_model, [run.sae], chats).read_first_epoch(9)
    for ids in (sequences.ids, build_prompt_batch(chat_model, run.sae, chats[0]).ids[0]):
        assert chat_model.tokenizer.decode(ids).startswith("04 Mar 2031<start>")
    later = make_random_sae(provenance={"data": {"date": "2031-04-01"}})
    assert (
        open_loader_for_saes(chat_model, [later, run.sae], chats).tokenization.date == "2031-04-01"
    )


def test_chat_over_size_limit_raises_before_tokenization(chat_model):
    chat = [make_turn("user", "the cat " * 2_500_000)]
    with pytest.raises(ValueError, match=r"row 1: .*20,000,000 characters.*Split it"):
        open_token_loader(chat_model, [[USER], chat])
    with pytest.raises(ValueError, match="20,000,000 characters"):
        build_prompt_batch(chat_model, make_random_sae(), chat)


def test_parse_cell_reads_a_printed_numpy_array_of_messages():
    messages = [{"role": "user", "content": "a} {b"}, {"role": "assistant", "content": "c" * 99}]
    assert parse_cell(str(np.array(messages))) == messages
