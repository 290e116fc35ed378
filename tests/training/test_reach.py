"""Parameters that only some samples, workers or steps reach train as in plain PyTorch."""

import copy
import json
from random import Random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from hvdclip.config.data import ReadConfig
from hvdclip.config.training import OptimizerConfig
from hvdclip.data.opening import open_dataset
from hvdclip.data.sampler import Sampler
from hvdclip.errors import JobStop
from hvdclip.runs import checkpoints
from hvdclip.training import adamw
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, run
from tests.runs import last_checkpoint, records
from tests.text.encoders import WORDS, write_encoder, write_lines
from tests.training import routed

STEPS, BATCH = 12, 5
SETTINGS = f"""--loss {routed.__name__}:loss --precision fp64 --steps {STEPS} --lr 0.01 --warmup 0
    --lr-scheduler const --grad-clip-norm 1 --global-batch-size {BATCH} --batch-size 1
    --save-frequency 0 --report-to none --workers 0 --wd 0.2"""
PAIRS = [[" ".join(Random(f"{n}{x}").choices(WORDS, k=3)) for x in "ab"] for n in range(20)]


def words(folder, name, *more):
    data = folder / "pairs.jsonl"
    if not data.exists():
        write_lines(data, [{"anchor": a, "positive": b} for a, b in PAIRS])
    given = ["--model", f"hf:{folder}/model", "--train-data", data, "--logs", folder]
    return ["train", *given, *SETTINGS.split(), "--name", name, *more]


def weights(run):
    return load_file(last_checkpoint(run) / "model.safetensors")


def train_densely(network, folder):
    """Returns the gradient norms, and the steps that AdamW has made with each parameter."""
    order = Sampler(
        open_dataset(str(folder / "pairs.jsonl"), ReadConfig()), seed=0, batch_size=BATCH
    )
    parameters, norms = list(network.double().parameters()), []
    groups = [{"params": [x], "weight_decay": 0.2 * (x.ndim > 1)} for x in parameters]
    optimizer = torch.optim.AdamW(groups, lr=0.01)

    def embed(texts):
        rows = [["[CLS]", *text.split(), "[SEP]"] for text in texts]
        ids = torch.tensor([[routed.VOCABULARY.index(word) for word in row] for row in rows])
        return F.normalize(network(ids)[0].mean(1))

    for step in range(STEPS):
        pairs = [PAIRS[x] for x in order.batch(*divmod(step, order.steps_per_epoch))]
        optimizer.zero_grad()
        routed.loss(*map(embed, zip(*pairs, strict=True))).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1).item())
        optimizer.step()
    return norms, {k: optimizer.state[x].get("step", 0) for k, x in network.named_parameters()}


def test_a_routers_experts_train_as_in_one_dense_loop(tmp_path):
    network = routed.write_routed(tmp_path / "model")
    command(*words(tmp_path, "alone", "--batch-size", 2, "--stop-at-step", 2))
    command(*words(tmp_path, "alone", "--batch-size", 5))
    faults = Faults(tmp_path / "faults", fault("synchronize", rank=0, step=7))
    run(*elastic_horovodrun(3), *HVDCLIP, *words(tmp_path, "job"), env=faults.env, timeout=150)
    assert not faults.unfired() and {x["world_size"] for x in records(tmp_path / "job")} == {2, 3}

    norms, steps = train_densely(network, tmp_path)
    assert steps["unused.weight"] == 0 and steps["in_training.weight"] == STEPS
    assert all(0 < steps[x] < STEPS for x in ("table.weight", "experts.1.weight"))
    for name in ("alone", "job"):
        assert [x["grad_norm"] for x in records(tmp_path / name)] == pytest.approx(norms, rel=1e-9)
        torch.testing.assert_close(
            weights(tmp_path / name), network.state_dict(), rtol=0, atol=1e-9
        )


def test_a_dropped_layer_trains_and_its_draws_follow_from_the_seed(tmp_path):
    start = routed.write_routed(tmp_path / "model", drops_layers=True).dropped.weight
    for name in "ab":
        command(*words(tmp_path, name, "--steps", 3))
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert (weights(tmp_path / "a")["dropped.weight"] - start).abs().max() > 0.005


def test_a_probe_fine_tunes_every_expert(tmp_path):
    start = routed.write_routed(tmp_path / "model").state_dict()
    for name, end in (("train", "ban"), ("test", "del")):
        rows = [{"text": f"{x} {end}", "label": f"c{n % 2}"} for n, x in enumerate(WORDS)]
        write_lines(tmp_path / f"{name}.jsonl", rows)
    data = [x for name in ("train", "test") for x in (f"--{name}-data", tmp_path / f"{name}.jsonl")]
    flags = ["--epochs", 1, "--finetune-epochs", 3, "--output", tmp_path / "result.json"]
    command("probe", "--model", f"hf:{tmp_path}/model", *data, *flags)
    tuned = load_file(tmp_path / json.loads((tmp_path / "result.json").read_text())["tower_file"])
    unchanged = {name.split(".")[0] for name, x in start.items() if torch.equal(x, tuned[name])}
    assert unchanged == {"in_training", "dropped", "unused"}


def test_the_state_of_an_optimiser_without_the_unreached_parameters_loads():
    parameters = dict(routed.Routed(routed.RoutedConfig()).named_parameters())
    subset = {name: x for name, x in parameters.items() if name.startswith(("experts.3", "in_"))}
    config = adamw.with_presets(OptimizerConfig(), None)
    old, new = (adamw.build_adamw(x, config) for x in (subset, parameters))
    for parameter in subset.values():
        parameter.grad = torch.randn_like(parameter)
    old.step()
    adamw.accept_state_of(new, lambda: subset)
    for _ in range(2):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
        assert set(new.state) == set(subset.values())
        torch.testing.assert_close(*([x.state[p] for p in subset.values()] for x in (new, old)))
        old = new


def test_the_first_releases_moments_go_to_the_experts_that_it_trained(tmp_path, monkeypatch):
    """It trained those that the trial reached at the start. Here the choice moves with a weight."""
    start = routed.write_routed(tmp_path / "model").words.weight[2, 0].item()
    forward, build, reached = routed.Routed.forward, adamw.build_adamw, {}

    def moving(network, input_ids, **more):
        is_untrained = network.words.weight[2, 0].item() == start
        input_ids = input_ids.index_fill(1, torch.tensor([1]), 8 if is_untrained else 9)
        return forward(network, input_ids, **more)

    def build_as_then(parameters, *settings):
        chosen = "words", "experts.0"
        reached.update({k: x for k, x in parameters.items() if k.startswith(chosen)})
        return build(reached, *settings)

    monkeypatch.setattr(routed.Routed, "forward", moving)
    with monkeypatch.context() as patch:
        patch.setattr(adamw, "build_adamw", build_as_then)
        command(*words(tmp_path, "run", "--stop-at-step", 1))
    command(*words(tmp_path, "run", "--stop-at-step", 3))
    moments = checkpoints.read_state(last_checkpoint(tmp_path / "run"))["optimizer"]
    steps = sorted(int(x["step"]) for x in moments["state"].values())
    assert steps == [1, 1, 2, 2, 2, 2, 3], "expert 0; expert 1 and in_training; the words"


@pytest.mark.parametrize(("side", "part", "size"), [(0, "anchor", 1), (1, "positive", 3)])
def test_a_non_finite_embedding_is_traced_to_its_tower_and_sample(tmp_path, side, part, size):
    from transformers import AutoModel

    network = AutoModel.from_pretrained(write_encoder(tmp_path / "model"))
    network.get_input_embeddings().weight.data[1] = torch.nan  # The unknown word's.
    network.save_pretrained(tmp_path / "model")
    pairs = copy.deepcopy(PAIRS[:BATCH])
    pairs[3][side] = "zebra"
    write_lines(tmp_path / "pairs.jsonl", [{"anchor": a, "positive": b} for a, b in pairs])
    named = f"text tower's embedding of the {part} is not finite for .*pairs.jsonl, line 4\\. Look"
    with pytest.raises(JobStop, match=named) as stop:
        command(*words(tmp_path, "run", "--batch-size", size))
    assert stop.value.exit_code == 3
