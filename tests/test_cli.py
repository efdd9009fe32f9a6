import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock, call

import pytest
import yaml
from support import HOOK, has_same_weights, make_corpus, make_random_sae

import hooked_sae as hs
from hooked_sae.cli import main

pytestmark = pytest.mark.cpu
NESTED_ALIASES = "a0: &a0 x\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(10)
)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps({"a": "x y", "b": text}) + "\n" for text in make_corpus(80)))
    return ["--data", str(path), "--column", "b"]


@pytest.fixture
def command(folders, data, tmp_path):
    model = ["--model", str(folders["gpt2"]), "--hook", HOOK, "--d-sae", "64", "--no-progress"]
    return ["train", *model, *data, "--tokens", "2k", "--out", str(tmp_path / "out")]


def test_train_and_eval_match_python_api(command, data, model, tmp_path, capsys):
    assert main([*command, "--activation", "TopK(4)", "--revival", "None"]) == 0
    assert "delta CE" in capsys.readouterr().out
    recipe = hs.Recipe(HOOK, 64, hs.TopK(4), None)
    sae = hs.train(model, make_corpus(80), recipe, tokens=2000, progress=False).sae
    assert has_same_weights(hs.SAE.load(tmp_path / "out"), sae)
    assert main(["eval", str(tmp_path / "out"), *data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == hs.evaluate(model, sae, make_corpus(80)).to_dict()


def test_repeated_flags_make_a_sweep(command, tmp_path):
    activations = ["ReLU(l0=4)", "BatchTopK(4)", "JumpReLU(l0=4)", "Gated(4)"]
    flags = [argument for activation in activations for argument in ("--activation", activation)]
    transcoder = ["--target-hook", "blocks.1.hook_mlp_out", "--skip", "--matryoshka", "8,16"]
    assert (
        main([*command, *flags, "--revival", "AuxK", "--revival", "Resample(2)", *transcoder]) == 0
    )
    saes = [hs.SAE.load(tmp_path / "out" / str(index)) for index in range(8)]
    assert [type(sae.activation) for sae in saes[::2]] == [
        hs.ReLU,
        hs.BatchTopK,
        hs.JumpReLU,
        hs.Gated,
    ]
    assert saes[1].provenance["recipe"]["revival"] == {"kind": "Resample", "times": 2}
    assert saes[1].W_skip is not None


def test_errors_have_no_traceback_and_options_are_not_executed(command, tmp_path, capsys):
    assert main([*command, "--hook", "blocks.1.resid\x1b[2J"]) == 1
    error = capsys.readouterr().err
    assert "nearest valid" in error
    assert "Traceback" not in error
    assert "\x1b[2J" not in error
    with pytest.raises(SystemExit):
        main([*command, "--activation", f"open({str(tmp_path / 'made')!r}, 'w')"])
    assert not (tmp_path / "made").exists()


def test_dashboard_matches_python_api(trained, model, folders, data, tmp_path, capsys):
    trained.sae.save(tmp_path / "sae")
    command = ["dashboard", str(tmp_path / "sae"), *data, "--out", str(tmp_path / "a.html")]
    assert main(command) == 1
    assert "Pass --model" in capsys.readouterr().err
    assert main([*command, "--model", str(folders["gpt2"])]) == 0
    expected = hs.Features(model, trained.sae, make_corpus(80)).dashboard(tmp_path / "b.html")
    assert (tmp_path / "a.html").read_bytes() == expected.read_bytes()


def test_dashboard_does_not_overwrite_corpus(trained, data, tmp_path, capsys):
    trained.sae.save(tmp_path / "sae")
    before = (tmp_path / "corpus.jsonl").read_bytes()
    assert main(["dashboard", str(tmp_path / "sae"), *data, "--out", data[1]]) == 1
    assert "never replaced" in capsys.readouterr().err
    assert (tmp_path / "corpus.jsonl").read_bytes() == before


def test_train_writes_config_that_reproduces_run(command, tmp_path, monkeypatch):
    make_random_sae(hs.JumpReLU()).save(tmp_path / "start")
    sweep = ["--start-from", str(tmp_path / "start"), "--d-sae=96", "--matryoshka", "8,16"]
    command = [argument for argument in command if argument not in ("--d-sae", "64")]
    assert main([*command, *sweep, "--revival", "None", "--revival", "AuxK(4)"]) == 0
    config = tmp_path / "out" / "repeat.yaml"
    written = config.read_text()
    monkeypatch.setattr("hooked_sae.training.recipe._MIN_WARM_START_ANGLE", 0.05)
    monkeypatch.setattr("hooked_sae.training.settings.round_to_power_of_two", lambda *_: 32)
    assert main(["train", "--config", str(config)]) == 0
    assert main(["train", "--config", str(config), "--out", str(tmp_path / "again")]) == 0
    for index in "01":
        assert has_same_weights(
            *(hs.SAE.load(tmp_path / name / index) for name in ("out", "again"))
        )
    assert config.read_text() == written


def test_config_is_equivalent_to_flags(folders, model, tmp_path):
    parts = {"a.txt": make_corpus(40), "b.txt": make_corpus(40, seed=1)}
    for name, texts in parts.items():
        (tmp_path / name).write_text("\n".join(texts))
    paths = [tmp_path / name for name in parts]
    settings = {
        "model": str(folders["gpt2"]),
        "data": [str(path) for path in paths],
        "hook": "blocks.*.hook_resid_post",
        "d-sae": 32,
        "activation": "TopK(2)",
        "revival": None,
        "lr": "1e-3",
        "matryoshka": [4, 8],
        "bos": False,
        "tokens": "5M",
        "progress": False,
        "out": str(tmp_path / "out"),
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8-sig")
    assert main(["train", "--config", str(tmp_path / "run.yaml"), "--tokens", "0.5k"]) == 0
    recipe = hs.Recipe("blocks.2.hook_resid_post", 32, hs.TopK(2), None, 1e-3, matryoshka=(4, 8))
    sae = hs.train(model, hs.Text(paths, bos=False), recipe, tokens=500, progress=False).sae
    assert has_same_weights(hs.SAE.load(tmp_path / "out" / "2"), sae)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("token: 5M", "'token: 5M' is not a setting"),
        ("tokens: many", "--tokens: 'many'"),
        ("tokens: [1, 2]", "one value"),
        ("data: a\ndata: b", "data is a duplicate key"),
        ("- a", "one for each flag"),
        ("hook: [", "not a valid YAML"),
        ("model: !!python/name:os.getcwd", "not a valid YAML"),
        ("recipes: [{tokens: 5}]", "not a setting"),
        ("out: x", "Pass --tokens"),
        ("token: null", "not a setting"),
        ("data: &a [*a]", "recursive aliases"),
        pytest.param(NESTED_ALIASES, "nested or recursive aliases", id="nested aliases"),
    ],
)
def test_invalid_config_reports_cause(tmp_path, capsys, content, message):
    (tmp_path / "run.yaml").write_text(content)
    assert main(["train", "--config", str(tmp_path / "run.yaml")]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def parse_train_config(tmp_path, monkeypatch):
    """Return a function from a config and flags to the arguments that `train` would run with."""
    launch, load_model = Mock(side_effect=KeyboardInterrupt), Mock()
    monkeypatch.setattr("hooked_sae.cli.train.launch", launch)
    monkeypatch.setattr("hooked_sae.cli.inputs.load_model", load_model)
    monkeypatch.chdir(tmp_path)

    def parse_config(content, *flags):
        (tmp_path / "run.yaml").write_text(f"model: m\ndata: d.csv\ntokens: 5\n{content}")
        assert main(["train", "--config", "run.yaml", *flags]) == 130
        return (*launch.call_args.args[2:5], load_model.call_args.kwargs)

    return parse_config


def test_config_values_are_read_as_typed(parse_train_config):
    text, (recipe,), settings, model_options = parse_train_config(
        "out: 1.10\nrevision: 0123456\ncolumn: no\nsplit: 2027-13-01\nbos: no\ndtype: null\n"
        "hook: h\nseed: 010\nmatryoshka: [4, 8]\noptions: {skiprows: 1, quoting: false}"
    )
    assert (str(settings.out), model_options["revision"]) == ("1.10", "0123456")
    assert (text.column, text.split, text.bos) == ("no", "2027-13-01", False)
    assert text.options == {"skiprows": 1, "quoting": False}
    assert (recipe.seed, recipe.matryoshka) == (10, (4, 8))


def test_null_in_recipe_entry_overrides_shared_value(parse_train_config):
    _, recipes, *_ = parse_train_config(
        "out: o\nhook: h\ntarget_hook: t\nlr: 0.1\nrecipes: [&first {seed: 1}, "
        "{<<: *first, target_hook: null, lr: null}, {target_hook: [null, u]}]"
    )
    assert [(recipe.target_hook, recipe.lr, recipe.seed) for recipe in recipes] == [
        ("t", 0.1, 1),
        (None, None, 1),
        (None, 0.1, 0),
        ("u", 0.1, 0),
    ]


def test_hook_flag_collapses_expanded_sweep(parse_train_config):
    entries = [
        {"hook": f"blocks.{i}.x", "activation": f"TopK({k})"} for k in (2, 4) for i in range(3)
    ]
    _, recipes, *_ = parse_train_config(f"out: o\nrecipes: {entries}", "--hook", HOOK)
    assert recipes == [hs.Recipe(HOOK, activation=hs.TopK(k)) for k in (2, 4)]


def test_repeated_data_is_all_read(command, model, tmp_path):
    paths = [tmp_path / "corpus.jsonl", tmp_path / "more.jsonl"]
    paths[1].write_text("".join(json.dumps({"b": text}) + "\n" for text in make_corpus(80, seed=1)))
    assert main([*command, "--data", str(paths[1])]) == 0
    text, recipe = hs.Text(paths, column="b"), hs.Recipe(HOOK, 64)
    sae = hs.train(model, text, recipe, tokens=2000, progress=False).sae
    assert has_same_weights(hs.SAE.load(tmp_path / "out"), sae)


def test_out_may_be_inside_data_directory(command, tmp_path):
    command[command.index("--data") + 1] = str(tmp_path)
    assert main(command) == 0
    first = hs.SAE.load(tmp_path / "out")
    shutil.rmtree(max((tmp_path / "out" / "checkpoints").glob("0*")))
    assert main(command) == 0
    assert has_same_weights(hs.SAE.load(tmp_path / "out"), first)


def test_missing_gpu_is_reported_before_model_loads(command, capsys):
    assert main([*command, "--device", "cuda", "--model", "./absent"]) == 1
    assert "cuda" in capsys.readouterr().err


def test_eval_loads_the_weights_that_the_sae_names(data, tmp_path, monkeypatch):
    model_record = {"name": "someone/model", "checkpoint_value": 1000, "processing": []}
    make_random_sae(provenance={"model": model_record}).save(tmp_path / "sae")
    load = Mock(side_effect=OSError)
    monkeypatch.setattr("hooked_sae.cli.inputs.load_model", load)
    for flags in ([], ["--revision", "step2"], ["--model", "someone/other"]):
        assert main(["eval", str(tmp_path / "sae"), *data, *flags]) == 1
    defaults = {"dtype": None, "processing": ()}
    assert load.call_args_list == [
        call("someone/model", checkpoint_value=1000, **defaults),
        call("someone/model", revision="step2", **defaults),
        call("someone/other", **defaults),
    ]


def test_convert_round_trips_and_eval_applies_processing(folders, data, tmp_path, capsys):
    sae, (native, saelens, restored) = (
        make_random_sae(hs.TopK(4)),
        (str(tmp_path / name) for name in "abc"),
    )
    sae.save(native)
    centred = ["--processing", "['center_writing_weights']"]
    assert main(["convert", native, saelens, "--format", "saelens", *centred]) == 0
    assert main(["convert", saelens, restored]) == 0
    assert has_same_weights(hs.SAE.load(restored), sae)
    assert main(["convert", native, restored]) == 1
    assert "overwrite" in capsys.readouterr().err
    assert main(["eval", restored, "--model", str(folders["gpt2"]), *data, "--json"]) == 0
    model = hs.load_model(folders["gpt2"], processing=["center_writing_weights"])
    expected = hs.evaluate(model, hs.SAE.load(restored), make_corpus(80)).delta_ce
    assert json.loads(capsys.readouterr().out)["delta_ce"] == pytest.approx(expected)


def test_demo_saves_two_saes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--tokens", "20000"]) == 0
    assert "ce_recovered" in capsys.readouterr().out
    assert [hs.SAE.load("demo-sae", n).activation for n in "01"] == [
        hs.BatchTopK(32),
        hs.ReLU(l0=32),
    ]


def test_train_runs_under_torchrun(command, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, *local, "-m", "hooked_sae.cli", *command],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("delta CE") == 1
    assert hs.SAE.load(tmp_path / "out").provenance["training"]["processes"] == 2
