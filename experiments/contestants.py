"""One trainer in one setting, run by benchmark.py in a subprocess.

Each trainer calls `WindowTimer.record_step` after every step. SAELens and sparsify get pretokenized
text, which is their fastest input. hooked_sae gets raw text, and its tokenization is timed.
"""

import gzip
import json
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import wraps
from itertools import islice

PROCESS_START_TIME = time.perf_counter()

import torch  # noqa: E402 (start-up time includes the imports)
from recording import collect_warnings, describe_exception  # noqa: E402
from workloads import BATCH  # noqa: E402

CUDA_CONTEXT_GB = 0.7
UPDATE_BYTES_PER_WEIGHT = 32
"""In float32: write and read the gradient, and read and write the weight and both moments."""


class WindowTimer:
    """Times windows of complete buffer refills, and blocks on stdin between windows."""

    def __init__(self, spec, channel):
        self.spec, self.channel, self.step_count = spec, channel, 0
        self.seconds_by_phase, self.nested_seconds = Counter(), []
        self.window_start = PROCESS_START_TIME
        self.metadata = {}

    def get_time(self):
        if self.spec["device"] != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def record_step(self):
        """After the warm-up, each round is `lead_in` untimed steps and `window` timed ones."""
        self.step_count += 1
        if self.step_count == 1:
            self.start_up_seconds = self.get_time() - PROCESS_START_TIME
        lead_in, window = self.spec["lead_in"], self.spec["window"]
        if self.step_count < self.spec["warmup"]:
            return
        step_in_round = (self.step_count - self.spec["warmup"]) % (lead_in + window)
        if step_in_round == 0:
            seconds = self.get_time() - self.window_start
            self.send_result(
                rate=window * BATCH / seconds,
                parts={
                    name: phase_seconds / seconds
                    for name, phase_seconds in self.seconds_by_phase.items()
                },
                start_up=self.start_up_seconds,
            )
        elif step_in_round == lead_in:  # The memory that `send_result` freed is allocated again.
            self.window_start = self.get_time()

    def send_result(self, **result):
        result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if self.spec["device"] != "cpu":
            torch.cuda.empty_cache()
            result["device_gb"] = torch.cuda.max_memory_allocated() / 1e9
            result["idle_gb"] = torch.cuda.memory_reserved() / 1e9 + CUDA_CONTEXT_GB
        print(json.dumps(result | self.metadata), file=self.channel, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.seconds_by_phase.clear()
        self.window_start = self.get_time()

    def instrument_method(self, owner, method, phase):
        """Add the time in `owner.method` to `phase`, excluding nested instrumented methods."""
        original = getattr(owner, method)

        @wraps(original)
        def timed_method(*arguments, **options):
            start = self.get_time()
            self.nested_seconds.append(0)
            result = original(*arguments, **options)
            seconds = self.get_time() - start
            self.seconds_by_phase[phase] += seconds - self.nested_seconds.pop()
            if self.nested_seconds:
                self.nested_seconds[-1] += seconds
            return result

        setattr(owner, method, timed_method)


def call_after(owner, method, action):
    """Call `action` with the result of each call of `owner.method`."""
    original = getattr(owner, method)

    @wraps(original)
    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        action(result)
        return result

    setattr(owner, method, wrapper)


def tokenize_corpus(spec, tokens):
    """Return at least `tokens` token ids in sequences of `spec["context"]`, repeated if needed."""
    from transformers import AutoTokenizer

    tokenizer, token_ids = AutoTokenizer.from_pretrained(spec["model"]), []
    with (gzip.open if spec["corpus"].endswith(".gz") else open)(spec["corpus"], "rt") as lines:
        while len(token_ids) < min(tokens, 2**20) and (line_batch := list(islice(lines, 32))):
            texts = [json.loads(line)["text"] for line in line_batch]
            for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]:
                token_ids += [*ids, tokenizer.eos_token_id]
    width = spec["context"] - 1
    rows = torch.tensor(token_ids[: len(token_ids) // width * width]).view(-1, width)
    rows = torch.nn.functional.pad(rows, (1, 0), value=tokenizer.bos_token_id)
    return rows.repeat(-(-tokens // rows.numel()), 1)


def build_token_dataset(spec, tokens):
    import datasets

    rows = tokenize_corpus(spec, tokens)
    return datasets.Dataset.from_dict({"input_ids": rows.tolist()}).with_format("torch")


def run_hooked_sae(spec, timer):
    import hooked_sae as hs
    from hooked_sae.training.monitor import Monitor
    from hooked_sae.training.sae_trainer import SAETrainer

    def step_with_metadata(learner, x, *arguments, step=SAETrainer.step):
        step(learner, x, *arguments)
        timer.metadata["dead"] = len(learner.tracker.dead_indices) / spec["d_sae"]
        timer.metadata["activation_dtype"] = str(x.dtype)

    SAETrainer.step, timer.metadata["warnings"] = step_with_metadata, collect_warnings()
    call_after(Monitor, "advance_progress", lambda _: timer.record_step())
    if not spec["gpu_procedure"]:  # Synchronizing for each phase would slow a GPU down.
        instrument_phases(timer)
    if spec["activation"] == "ReLU":
        disable_tenth_of_latents(spec["d_sae"])
    model = hs.load_model(spec["model"], device=spec["device"])
    text = hs.Text(spec["corpus"], context=spec["context"], bos=True)
    activation = getattr(hs, spec["activation"])(spec["k"])
    options = {"batch_size": BATCH, "buffer_tokens": spec["buffer"], "eval_every": 0, "reuse": 1}
    recipe = {"hook": spec["hook"], "d_sae": spec["d_sae"], "activation": activation}
    if spec["gpu_procedure"]:  # The timed start of a long run would never reach the target k.
        recipe["anneal"] = 1
    recipes = [hs.Recipe(**recipe, seed=seed) for seed in range(spec.get("saes", 1))]
    precision = spec.get("precision", "auto")
    hs.train(model, text, recipes, tokens=spec["tokens"], precision=precision, **options)


def instrument_phases(timer):
    from hooked_sae.data.activation_streams import ActivationStream
    from hooked_sae.data.shuffle_buffer import ShuffleBuffer
    from hooked_sae.data.token_loader import TokenLoader
    from hooked_sae.training.sae_trainer import SAETrainer

    timer.instrument_method(TokenLoader, "read_batch", "tokenise")
    timer.instrument_method(ActivationStream, "read_chunk", "harvest")
    timer.instrument_method(ShuffleBuffer, "peek", "buffer")
    timer.instrument_method(SAETrainer, "step", "step")


def disable_tenth_of_latents(d_sae):
    """Keep every tenth latent dead, so that every step computes ghost grads."""
    from hooked_sae.training import launch

    def disable_latents(state):
        state["sae.b_enc"][::10] -= 50
        state["tokens_since_active"][::10] = 10**9
        state["dead_indices"] = torch.arange(d_sae)[::10]

    call_after(launch, "build_initial_state", disable_latents)


def build_saelens_runner(spec, data, sae_options=None, **options):
    import sae_lens
    from transformer_lens.model_bridge import TransformerBridge

    dtype = torch.bfloat16 if spec.get("bf16_model") else torch.float32
    model = TransformerBridge.boot_transformers(spec["model"], device=spec["device"], dtype=dtype)
    config_type, config_options = {
        "TopK": (sae_lens.TopKTrainingSAEConfig, {"k": spec["k"]}),
        "BatchTopK": (sae_lens.BatchTopKTrainingSAEConfig, {"k": spec["k"]}),
        "JumpReLU": (sae_lens.JumpReLUTrainingSAEConfig, {}),
        "ReLU": (sae_lens.StandardTrainingSAEConfig, {}),
    }[spec["activation"]]
    if spec.get("sparse"):
        config_options["use_sparse_activations"] = True
    if "rescale" in spec and "k" in config_options:
        config_options["rescale_acts_by_decoder_norm"] = spec["rescale"]
    settings = {
        "sae": config_type(
            d_in=spec["d_in"], d_sae=spec["d_sae"], **config_options, **sae_options or {}
        ),
        "model_name": spec["model"],
        "hook_name": spec["hook"],
        "dataset_path": "local",
        "context_size": spec["context"],
        "training_tokens": spec["tokens"],
        "train_batch_size_tokens": BATCH,
        "n_sequences_in_buffer": spec["buffer"] // spec["context"],
        "store_batch_size_prompts": spec.get("prompts", BATCH) // spec["context"],
        "device": spec["device"],
        "autocast": spec.get("autocast", False),
        "prefetch_llm_batches": spec.get("prefetch", False),
        "compile_sae": spec.get("compile_sae", False),
        "compile_llm": spec.get("compile_llm", False),
        "logger": sae_lens.LoggingConfig(log_to_wandb=False),
        "output_path": None,
        "checkpoint_path": None,
    }
    config = sae_lens.LanguageModelSAERunnerConfig(**settings | options)
    return sae_lens.LanguageModelSAETrainingRunner(config, data, model)


def run_saelens(spec, timer):
    from sae_lens.training.sae_trainer import SAETrainer

    def finish_step(output):
        output.feature_acts = output.hidden_pre = None  # Gigabytes, and only logging reads them.
        timer.record_step()

    if spec.get("tf32"):
        torch.set_float32_matmul_precision("high")
    call_after(SAETrainer, "step", finish_step)
    data = build_token_dataset(spec, min(spec["tokens"], 300_000))
    build_saelens_runner(spec, data, dead_feature_window=10**9).run()  # No auxiliary loss.


def run_sparsify(spec, timer):
    if spec["device"] == "cpu":  # It selects its Triton decoder wherever Triton is installed.
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    import sparsify
    from transformers import AutoModel

    timer.metadata["decoder"] = sparsify.utils.decoder_impl.__name__
    dtype = torch.bfloat16 if spec.get("bf16_model") else torch.float32
    model = AutoModel.from_pretrained(spec["model"], dtype=dtype)
    model.config.use_cache = False
    blocks = model.get_submodule(spec["module"].split(".")[0])
    if spec.get("truncate"):
        del blocks[spec["layer"] :]
    config = sparsify.TrainConfig(
        sparsify.SaeConfig(num_latents=spec["d_sae"], k=spec["k"]),
        batch_size=BATCH // spec["context"],
        hookpoints=[spec["module"]],
        micro_acc_steps=spec.get("micro", 1),
        optimizer=spec.get("optimizer", "signum"),
        log_to_wandb=False,
        save_every=10**9,
    )
    data = [{"input_ids": row} for row in tokenize_corpus(spec, spec["tokens"])]
    trainer = sparsify.Trainer(config, data, model.to(spec["device"]))
    call_after(trainer.optimizers[0], "zero_grad", lambda _: timer.record_step())
    for sae in trainer.saes.values():
        if spec.get("compile_sae"):
            sae.compile()
        if spec.get("autocast") and spec["device"] == "cpu":  # Its own autocast is for CUDA only.
            sae.forward = torch.autocast("cpu", torch.bfloat16)(sae.forward)
    if spec.get("compile_llm"):
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
    trainer.fit()


def run_limit(spec, timer):
    """Tokens/s if only the required dense matmuls took time, and on a GPU the weight update."""
    from hooked_sae.ops import PackedLinear, has_fast_bfloat16

    device, is_cpu = spec["device"], spec["device"] == "cpu"

    def time_fastest_call(function):
        durations = []
        for _ in range(40):
            start = timer.get_time()
            function()
            durations.append(timer.get_time() - start)
        return min(durations)

    def measure_flop_rate(dtype):
        sizes = (1024, 3072, 768) if is_cpu else (16384, 8192, 8192)
        if spec["rehearse"]:
            sizes = (64, 64, 64)
        x, W = (torch.randn(n, sizes[2], device=device).to(dtype) for n in sizes[:2])
        linear = PackedLinear(W, None, dtype)
        return 2 * x.numel() * len(W) / time_fastest_call(lambda: linear(x))

    def measure_bandwidth():
        """In bytes read and written per second."""
        source, target = torch.ones(2, 2**16 if is_cpu else 2**28, device=device)
        return 2 * source.nbytes / time_fastest_call(lambda: target.copy_(source))

    dtype = torch.bfloat16 if has_fast_bfloat16(torch.device(device)) else torch.float32
    weight_count = 2 * spec["d_in"] * spec["d_sae"]
    while True:
        flop_rate = model_flop_rate = measure_flop_rate(dtype)
        if is_cpu and not spec["bf16_is_sound"]:
            model_flop_rate = measure_flop_rate(torch.float32)
        # The encoder has half of the weights, and each takes two FLOPs per token.
        seconds = spec["model_flops"] / model_flop_rate + weight_count / flop_rate
        timer.metadata["tflops"] = flop_rate / 1e12
        if spec["gpu_procedure"]:
            bandwidth = measure_bandwidth()
            seconds += UPDATE_BYTES_PER_WEIGHT * weight_count / bandwidth / BATCH
            timer.metadata["bandwidth_tb_s"] = bandwidth / 1e12
        timer.send_result(rate=1 / seconds, parts={}, start_up=0)


def run_evaluation(spec, timer):
    """Time CE, KL, L0 and reconstruction metrics for one SAE on fixed sequences."""
    import hooked_sae as hs

    model = hs.load_model(spec["model"], device=spec["device"])
    data = build_token_dataset(spec, spec["tokens"]).select(
        range(spec["tokens"] // spec["context"])
    )
    W = torch.nn.functional.normalize(torch.randn(spec["d_sae"], spec["d_in"])).to(spec["device"])
    weights = {"W_enc": W.T / 4, "b_enc": W[:, 0] * 0, "W_dec": W, "b_dec": W[0] * 0}
    sae = hs.SAE.from_weights(**weights, hook=spec["hook"], activation=hs.TopK(spec["k"]))
    sae.provenance["data"] = {"bos": True, "context": spec["context"]}

    def evaluate_with_hooked_sae():
        return hs.evaluate(model, sae, data[:]["input_ids"]).ce_spliced

    def evaluate_with_saelens():
        from sae_lens import SAE, ActivationsStore
        from sae_lens.evals import EvalConfig, run_evals
        from sae_lens.training.activation_scaler import ActivationScaler

        with tempfile.TemporaryDirectory() as directory:
            sae.save(directory, format="saelens")
            saelens_sae = SAE.load_from_disk(directory, spec["device"])
        sequences_per_batch = spec["prompts"] // spec["context"]
        store = ActivationsStore.from_sae(
            model,
            saelens_sae,
            data,
            store_batch_size_prompts=sequences_per_batch,
            device=spec["device"],
        )
        metric_names = ("kl", "ce_loss", "l2_norms", "sparsity_metrics", "variance_metrics")
        config = EvalConfig(
            batch_size_prompts=sequences_per_batch,
            n_eval_reconstruction_batches=len(data) // sequences_per_batch,
            n_eval_sparsity_variance_batches=len(data) // sequences_per_batch,
            compute_featurewise_density_statistics=True,
            **{f"compute_{name}": True for name in metric_names},
        )
        timer.window_start = timer.get_time()
        metrics, _ = run_evals(saelens_sae, store, model, ActivationScaler(), config)
        return metrics["model_performance_preservation"]["ce_loss_with_sae"]

    if "prompts" in spec:
        import sae_lens  # noqa: F401 (imported before timing starts)
    timer.send_result(rate=0, parts={}, start_up=0)
    while True:
        ce = evaluate_with_saelens() if "prompts" in spec else evaluate_with_hooked_sae()
        seconds = timer.get_time() - timer.window_start
        timer.send_result(rate=spec["tokens"] / seconds, parts={}, start_up=0, ce=ce)


def main():
    spec = json.loads(sys.argv[1])
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Redirect all other output, including native code's, to the log.
    torch.set_num_threads(spec["threads"])
    torch.manual_seed(0)
    try:
        globals()[f"run_{spec['runner']}"](spec, WindowTimer(spec, channel))
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": describe_exception(error)}), file=channel, flush=True)


if __name__ == "__main__":
    main()
