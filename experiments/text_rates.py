"""Training throughput on packed text and chats, and delta CE on documents used as prompts.

    python experiments/text_rates.py packed,chats,prompts MODEL CORPUS HELD_OUT

Throughput is per CPU second of the entire call. Chats are built from CORPUS, with 2 to 6 messages.
"""

import gzip
import json
import random
import sys
import time

import torch

import hooked_sae as hs

TOKENS, HOOK = 250_000, "blocks.3.hook_resid_pre"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}\n{{ m.content }}\n{% endfor %}"


def read_texts(path):
    with gzip.open(path, "rt") as lines:
        return [json.loads(line)["text"] for line in lines]


def convert_to_chat(text, rng):
    words, messages = text.split(" "), []
    for role in ["user", "assistant"] * rng.randint(1, 3):
        word_count = int(rng.lognormvariate(3.5, 0.9)) + 1
        messages.append({"role": role, "content": " ".join(words[:word_count])})
        words = words[word_count:]
    return messages


def train_sae(model, data, **options):
    recipe = hs.Recipe(HOOK, 8 * model.cfg.d_model, hs.TopK(32))
    options = {"eval_tokens": 128, "eval_every": 0, "progress": False} | options
    return hs.train(model, data, recipe, tokens=TOKENS, **options)


def measure_throughput(model, data):
    start = time.process_time()
    train_sae(model, data)
    return f"{TOKENS / (time.process_time() - start):,.0f} tokens/s"


@torch.no_grad()
def measure_prompt_delta_ce(model, corpus, held_out):
    """Measure delta CE under `splice` on unpacked documents from `model.to_tokens`."""
    run = train_sae(model, corpus, eval_data=held_out, eval_tokens=20_000)
    sequences = [
        model.to_tokens(text)[:, : run.report.rule.context] for text in read_texts(held_out)[:120]
    ]

    def compute_loss():
        return torch.cat(
            [model(r, return_type="loss", loss_per_token=True)[0] for r in sequences]
        ).mean()

    clean_loss = compute_loss()
    with hs.splice(model, run.sae):
        delta_ce = compute_loss() - clean_loss
    return f"delta CE {delta_ce:.3f}, against {run.report.delta_ce:.3f} in the report"


if __name__ == "__main__":
    measurements, name, corpus, *held_out_paths = sys.argv[1:]
    model, rng = hs.load_model(name, "cpu"), random.Random(0)
    model.tokenizer.chat_template = model.tokenizer.chat_template or CHAT_TEMPLATE
    for measurement in measurements.split(","):
        if measurement == "prompts":
            print(measure_prompt_delta_ce(model, corpus, *held_out_paths))
        else:
            data = (
                corpus
                if measurement == "packed"
                else [convert_to_chat(t, rng) for t in read_texts(corpus)]
            )
            print(measurement, measure_throughput(model, data), flush=True)
