"""Sends SIGKILL at random moments of an overwriting save: python experiments/kills.py [KILLS]"""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from itertools import cycle
from tempfile import TemporaryDirectory

import torch

import hooked_sae as hs

D_IN, D_SAE = 128, 1024


def make_random_sae(k: int) -> hs.SAE:
    return hs.SAE.from_weights(
        W_enc=torch.randn(D_IN, D_SAE),
        b_enc=torch.randn(D_SAE),
        W_dec=torch.randn(D_SAE, D_IN),
        b_dec=torch.randn(D_IN),
        hook="blocks.0.hook_resid_post",
        activation=hs.TopK(k),
    )


def start_and_kill_writer(saes: list[hs.SAE], directory: str, delay_seconds: float) -> None:
    if (writer_pid := os.fork()) == 0:
        try:
            for sae in cycle(saes):
                sae.save(directory, overwrite=True)
        finally:
            os._exit(1)
    time.sleep(delay_seconds)
    os.kill(writer_pid, signal.SIGKILL)
    os.waitpid(writer_pid, 0)


def main(kill_count: int) -> None:
    torch.set_num_threads(1)  # A forked process cannot use its parent's thread pool.
    saes, counts, rng = [make_random_sae(4), make_random_sae(5)], Counter[str](), random.Random(0)
    with TemporaryDirectory() as directory:
        saes[1].save(directory)
        for _ in range(kill_count):
            start_and_kill_writer(saes, directory, rng.uniform(0.03, 0.1))
            counts["killed_in_mid_save"] += len(os.listdir(directory)) != 2
            loaded = hs.SAE.load(directory)
            counts["loadable"] += any(
                loaded.activation == sae.activation and torch.equal(loaded.W_dec, sae.W_dec)
                for sae in saes
            )
            saes[1].save(directory, overwrite=True)
            counts["clean_after_next_save"] += len(os.listdir(directory)) == 2
    print(json.dumps(counts))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
