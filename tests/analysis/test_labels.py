import itertools
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import support
import torch

import hooked_sae as hs
from hooked_sae.analysis.features.feature import Example
from hooked_sae.analysis.labels import examples, naming, prompts, replies

WORDS = [" cat", " dog", " bird", " green", " house", " river"]
DEAD_LATENT = len(WORDS)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(naming, "_INITIAL_BACKOFF_SECONDS", 0.001)


@pytest.fixture(scope="module")
def load_arguments(model, tmp_path_factory):
    """Each latent is active on one of `WORDS`, except the last, which is dead."""
    embeddings = model.embed(torch.arange(support.VOCAB_SIZE)[None])[0].detach()
    word_embeddings = embeddings[[model.tokenizer.encode(word)[-1] for word in [*WORDS, " a"]]]
    bias = torch.tensor([-0.95] * len(WORDS) + [-99])
    weights = {
        "W_enc": word_embeddings.T / word_embeddings.square().sum(1),
        "b_enc": bias,
        "W_dec": word_embeddings,
    }
    sae = hs.SAE.from_weights(**weights, b_dec=0 * embeddings[0], hook="embed.hook_out")
    directory = tmp_path_factory.mktemp("features")
    hs.Features(model, sae, support.make_corpus(200)).save(directory)
    return directory, model, sae


@pytest.fixture
def features(load_arguments):
    return hs.Features.load(*load_arguments)


def parse_prompt(messages):
    query = messages[-1]["content"]
    name = query.split("\n")[0].removeprefix("Name: ") if query.startswith("Name: ") else None
    return name, re.findall(r"(?m)^\d+\. (.*)", query)


def reply_correctly(messages):
    name, texts = parse_prompt(messages)
    if name is None:
        return f"Name: {Counter(re.findall(r'<< (.*?)>>', ' '.join(texts))).most_common(1)[0][0]}"
    if prompts.QUESTIONS["fuzzing"] in messages[0]["content"]:
        texts = ["".join(re.findall("<<(.*?)>>", text)) for text in texts]
    return json.dumps([int(f" {name}" in text) for text in texts])


def reply_constantly(messages):
    name, texts = parse_prompt(messages)
    return "Name: anything" if name is None else json.dumps([1] * len(texts))


def build_completion(content, finish_reason="stop", **fields):
    choice = {"message": {"content": content} | fields, "finish_reason": finish_reason}
    return json.dumps({"choices": [choice]}).encode()


@contextmanager
def serve_mock_llm(llm, faults=(None,)):
    """Serve `llm` locally. The first two attempts per prompt each get the next of `faults`."""
    requests, attempts, fault_cycle = [], Counter(), itertools.cycle(faults)
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            attempts[str(body)] += 1
            fault = next(fault_cycle) if attempts[str(body)] < 3 else None
            requests.append((self.path, dict(self.headers), body, fault))
            if fault == "hang":
                shutdown_event.wait()
                return
            content = "Well, hmm.\nI can't say." if fault == "unparsable" else llm(body["messages"])
            reply = content if isinstance(content, bytes) else build_completion(content)
            if any(message["role"] == "system" for message in body["messages"]):
                fault = 400  # As Gemma 2's chat template causes.
            with suppress(ConnectionError):
                self.send_response(fault if isinstance(fault, int) else 200)
                self.send_header("Retry-After", "0.01")
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(b"<html>" if fault == "no json" else reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            shutdown_event.set()
            server.shutdown()


@pytest.mark.parametrize(("llm", "score"), [(reply_correctly, 1), (reply_constantly, 0.5)])
def test_label_scores_tolerate_rate_limits_timeouts_and_invalid_replies(features, llm, score):
    faults = [None, 429, None, 503, "unparsable", None, None, "no json", None, None, "hang"]
    with serve_mock_llm(llm, faults) as (url, requests):
        server = hs.ChatServer(url, "mock", timeout=1)
        result = features.label(server, at_once=3)
    fault_counts = Counter(fault for *_, fault in requests)
    assert fault_counts.keys() == set(faults) and list(result.index) == list(range(DEAD_LATENT))
    assert 0 < result["unparsed"].sum() <= fault_counts["unparsable"] + fault_counts["no json"]
    scores = result[["detection", "fuzzing"]].stack().dropna()
    assert len(scores) >= 4 and set(scores) == {score}
    assert result.query("name == ''")["detection"].isna().all()


def test_correct_names_score_higher_than_shuffled_names(features):
    result = features.label(reply_correctly)
    assert result["name"].tolist() == [word.strip() for word in WORDS]
    assert (result[["detection", "fuzzing"]] == 1).all(axis=None) and result["texts"].min() >= 12
    shuffled = features.score(reply_correctly, dict(enumerate(result["name"][::-1])))
    assert shuffled[["detection", "fuzzing"]].mean().tolist() == pytest.approx([0.5] * 2, abs=0.2)
    assert features.model_labels[0].name == "cat"


def test_scoring_examples_are_disjoint_from_naming_examples(features, load_arguments):
    queries = []
    features.label(
        lambda messages: queries.append(parse_prompt(messages)) or reply_correctly(messages), [2]
    )
    naming_texts, *scoring_texts = (
        {re.sub("<<|>>", "", text) for text in texts} for _, texts in queries
    )
    assert len(naming_texts) == 8 and not naming_texts & set().union(*scoring_texts)
    for feature in hs.Features(*load_arguments[1:], support.make_corpus(4)):
        naming_examples, held_out = examples.split_examples(feature)
        assert not {e.row for e in naming_examples} & {e.row for e in held_out}
        assert bool(naming_examples) == bool(feature.firings)


def test_label_sends_concurrent_requests(features):
    barrier = threading.Barrier(3, timeout=20)

    def llm(messages):
        if parse_prompt(messages)[0] is None:
            barrier.wait()
        return reply_correctly(messages)

    assert len(features.label(llm, workers=3)) == 6


def test_label_resumes_after_interruption(features, load_arguments, tmp_path):
    def interrupt_on_bird(messages):
        if parse_prompt(messages)[0] == "bird":
            raise KeyboardInterrupt
        return reply_correctly(messages)

    with pytest.raises(KeyboardInterrupt):
        features.label(interrupt_on_bird, workers=1, out=tmp_path)
    assert {0, 1} <= hs.Features.load(tmp_path, *load_arguments[1:]).model_labels.keys() - {2}
    assert {0, 1} <= features.model_labels.keys() and 2 not in features.model_labels
    with pytest.raises(FileExistsError):
        hs.Features.load(*load_arguments).save(tmp_path)
    names = hs.Features.load(*load_arguments).label(reply_constantly, out=tmp_path)["name"]
    assert names[:3].tolist() == ["cat", "dog", "anything"]
    with pytest.raises(FileExistsError, match="other features"):
        hs.Features(*load_arguments[1:], support.make_corpus(4)).label(pytest.fail, out=tmp_path)


def test_model_labels_are_marked_escaped_and_preserve_user_labels(features):
    features.labels[0] = "user label"
    with pytest.warns(UserWarning, match=r"No scoring reply.*Name: <img src=x>\\x1b"):
        result = features.label(lambda _: "Name: <img src=x>\x1b[2J", [0, 1])
    assert features.labels == {0: "user label"} and features[0].label == "user label"
    assert features[1].label == "<img src=x>\x1b[2J (model-labelled)"
    assert "<img" not in features[1]._repr_html_() and "model-labelled" in features[1]._repr_html_()
    assert "\x1b" not in repr(features[1]) + result.to_string() + features.table().to_string()
    assert (result["unparsed"] == result["replies"] - 1).all() and result["fuzzing"].isna().all()


def test_chat_server_ignores_proxies_and_redirects(features, monkeypatch):
    with (
        serve_mock_llm(reply_correctly) as (proxy_url, proxy_requests),
        serve_mock_llm(reply_correctly, [307]) as (url, requests),
    ):
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy_url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "private")
        with pytest.raises(ValueError, match="answered 307"):
            features.label(hs.ChatServer(url, "mock", max_tokens=9), [0])
    ((path, headers, body, _),) = requests
    assert not proxy_requests and path == "/v1/chat/completions" and "private" not in str(headers)
    assert (body["model"], body["max_tokens"]) == ("mock", 9)


@pytest.mark.parametrize("api_key", ["caller-key", None])
@pytest.mark.parametrize(
    "header", ["X-Api-Key", "Authorization", "authorization", "Cookie", "User-Agent", "Host"]
)
def test_chat_server_sends_no_environment_value(monkeypatch, header, api_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"{header}: secret\nX-Gateway: secret")
    with serve_mock_llm(lambda _: "reply") as (url, requests):
        server = hs.ChatServer(url, "mock", api_key=api_key)
        assert server([{"role": "user", "content": "text"}]) == "reply"
    ((_, headers, _, _),) = requests
    assert "secret" not in str(requests)
    assert headers["Authorization"] == f"Bearer {api_key or 'none'}"


def test_chat_server_sends_basic_credentials_from_url(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: secret")
    with serve_mock_llm(lambda _: "reply") as (url, requests):
        hs.ChatServer(url.replace("//", "//user:password@"), "mock")([])
    ((_, headers, _, _),) = requests
    assert headers["Authorization"] == "Basic dXNlcjpwYXNzd29yZA=="
    assert "secret" not in str(requests)


def test_label_warns_on_one_failure_and_raises_on_consecutive_failures(features):
    def reject_dog(messages):
        if parse_prompt(messages)[0] == "dog":
            raise ValueError("rejected")
        return reply_correctly(messages)

    def raise_connection_error(_):
        raise ConnectionError("down")

    with pytest.raises(ConnectionError):
        features.label(raise_connection_error)
    with pytest.warns(UserWarning, match="1 of 6 latents failed.*rejected"):
        assert list(features.label(reject_dog).index) == [0, 2, 3, 4, 5]
    with pytest.raises(TypeError, match="ChatServer"):
        features.label("a model's name")
    with pytest.raises(ValueError, match="url must be"):
        hs.ChatServer(None, "mock")


@pytest.mark.parametrize(
    ("reply", "name", "answers"),
    [
        ("[1, 0]", ..., [True, False]),
        ("Of [1] and [2]:\n```json\n[0,1]\n```", None, [False, True]),
        ("Yes, no.", ..., [True, False]),
        ("[1, 0, 1]", ..., None),
        ("[1, 2]", ..., None),
        ("<think>[1, 1]", None, None),
        ("<think>Name: no</think>They are days.\n**Name:** weekdays\nBye", "weekdays", None),
        ("the word 'name': a noun", "the word 'name': a noun", None),
        ("so " * 99, None, None),
        ("Name: ...", None, None),
        ("", None, None),
        ("Hmm.\nName: cats\nor [1, 1]? But the second", None, None),
        ("Name: dogs\nThey all bark.", "dogs", None),
        ("[1, 0] because the first barks", ..., [True, False]),
        ('{"name": "dogs"}', "dogs", None),
        ('```json\n{\n "Name": "dogs",\n "why": "barks"\n}\n```', "dogs", None),
        ('{"answers": [1, 0]}', None, [True, False]),
        ('{"error": "overloaded"}', None, None),
        ('Name: "dogs"', "dogs", None),
        ('Name: "cat" or "dog"', '"cat" or "dog"', None),
        ("I'm sorry, but I can't help with that.", None, None),
        ("Name: I cannot tell", None, None),
        ("Name: sorry and other apologies", "sorry and other apologies", None),
        ("analysis of data", "analysis of data", None),
    ],
)
def test_reply_parsers_are_strict(reply, name, answers):
    assert parse_or_none(replies.parse_answers, reply, 2) == answers
    assert name is ... or parse_or_none(replies.parse_name, reply) == name


def parse_or_none(parse, *arguments):
    with suppress(replies.UnusableReplyError):
        return parse(*arguments)


@pytest.mark.parametrize(
    ("start", "end", "suffix"),
    [
        ("<think>", "</think>", ""),
        ("<think>", "</think>\n<answer>", "</answer>"),
        ("<thinking>", "</thinking>", ""),
        ("<seed:think>", "</seed:think>", ""),
        ("[THINK]", "[/THINK]", ""),
        ("◁think▷", "◁/think▷", ""),
        ("<|channel>thought\n", "<channel|>", "<turn|>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ("analysis", "assistantfinal", ""),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
    ],
)
def test_reply_parsers_use_only_final_answer(start, end, suffix):
    draft = "Maybe [1, 1]\nName: draft"
    for prefix in (start, ""):  # A chat template may put `start` in the prompt.
        assert replies.parse_name(f"{prefix}{draft}{end}dogs{suffix}") == "dogs"
        assert replies.parse_answers(f"{prefix}{draft}{end}No, yes{suffix}", 2) == [False, True]
    assert parse_or_none(replies.parse_name, start + draft) is None
    assert parse_or_none(replies.parse_answers, f"{start}Maybe [1, 1]", 2) is None


def test_chat_server_omits_separate_reasoning():
    parts = [{"type": "thinking", "thinking": "Name: draft"}, {"type": "text", "text": "dogs"}]
    bodies = iter([build_completion(parts), build_completion("dogs", reasoning="Name: draft")])
    with serve_mock_llm(lambda _: next(bodies)) as (url, _):
        server = hs.ChatServer(url, "mock")
        assert [server([]), server([])] == ["dogs", "dogs"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (build_completion(""), 'empty content.*"choices"'),
        (build_completion(None, reasoning_content="Name: draft"), "empty content"),
        (build_completion("Name: draft", "length"), "'length'. Raise max_tokens"),
        (build_completion("I'm sorry, but I can't."), "declined.*I'm sorry"),
        (b'{"error": "quota exceeded"}', "quota exceeded"),
        (b"<html>Sign in\x1b</html>", r"<html>Sign in\\x1b"),
    ],
)
def test_label_stops_early_on_unusable_replies(features, monkeypatch, body, message):
    monkeypatch.setattr(naming, "_MAX_CONSECUTIVE_UNUSABLE_REPLIES", 3)
    with serve_mock_llm(lambda _: body) as (url, requests):
        server = hs.ChatServer(url, "mock")
        with pytest.raises(ValueError, match=message):
            features.label(server, workers=1)
    assert len(requests) == 3 and not any(feature.label for feature in features)


def test_unusable_replies_raise_in_short_jobs_and_scoring(features):
    with pytest.raises(ValueError, match="no answer"):
        features.label(lambda _: "", [0])
    queries = []
    with pytest.raises(ValueError, match="during its reasoning"):
        names = dict(enumerate(WORDS))
        features.score(lambda query: queries.append(query) or "<think>[1]", names, workers=1)
    assert len(queries) == 10


def test_fuzzing_marks_do_not_reveal_class():
    def build_example(pieces, activations):
        return Example(0, 0, [0] * len(pieces), pieces, activations, activations.index(9))

    positive = build_example([" a", " b", " c", " d", " e", " f", " g"], [5, 0, 5, 9, 0, 0, 5])
    negative = build_example(["cout << x <", "y", ">", ">z >> w"], [0, 9, 0, 0])
    trials = examples.build_trials([positive], [negative], 0)
    assert sorted(trials["fuzzing"]) == [
        (" a b<< c d>> e f g", True),
        ("<<cout \u2039\u2039 x <y>>\u203a\u203az \u203a\u203a w", False),
    ]
    assert ("cout \u2039\u2039 x <y\u203a\u203az \u203a\u203a w", False) in trials["detection"]
    assert (
        prompts.mark_pieces(["a<", "<", "b>", ">"], [0, 1, 1, 0])
        == "a\u2039<<\u2039b\u203a>>\u203a"
    )


def test_judge_that_counts_marks_scores_chance(features):
    pool = examples.NegativePool(features, progress=False)
    for feature in list(features)[:DEAD_LATENT]:
        # Mark every second token, so that some marks are outside a shorter negative's window.
        positives = [
            replace(e, activations=[float((i - e.index) % 2 == 0) for i in range(len(e.pieces))])
            for e in feature.examples
        ]
        trials = examples.build_trials(positives, pool.get_negatives(feature), 0)["fuzzing"]
        negative_counts, positive_counts = (
            sorted(text.count("<<") for text, is_positive in trials if is_positive == expected)
            for expected in (False, True)
        )
        assert positive_counts == negative_counts and max(positive_counts) > 1


def test_overlapping_label_calls_keep_all_names(features, load_arguments, tmp_path):
    other = hs.Features.load(*load_arguments)
    features.labels[0] = "first"

    def label_other_first(messages):
        if not other.model_labels:
            other.label(reply_correctly, [2], out=tmp_path)
            other.labels[0] = "edited"
            other.save(tmp_path)
        return reply_correctly(messages)

    features.label(label_other_first, [0, 1], out=tmp_path, workers=1)
    saved = hs.Features.load(tmp_path, *load_arguments[1:])
    names = {latent: label.name for latent, label in saved.model_labels.items()}
    assert names == {0: "cat", 1: "dog", 2: "bird"} and saved.labels == {0: "edited"}


def test_deleted_model_label_is_renamed(features, load_arguments, tmp_path):
    features.label(reply_correctly, [0, 1, 2])
    features.save(tmp_path)
    loaded = hs.Features.load(tmp_path, *load_arguments[1:])
    for latent, instance in enumerate([features, loaded]):
        del instance.model_labels[latent]
        instance.label(reply_constantly, [0, 1, 2], out=tmp_path)
    saved = hs.Features.load(tmp_path, *load_arguments[1:]).model_labels
    assert [saved[latent].name for latent in range(3)] == ["anything", "anything", "bird"]
