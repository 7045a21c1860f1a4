"""The layers' curves have the numbers that the user would compute, at the trainer's steps."""

import gc
import json
import math
import tracemalloc

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, watch
from fairseq_graphlog._data.history import WeightNumbers
from fairseq_graphlog._probes import summaries
from fairseq_graphlog._training.sampling import gap_after
from fairseq_graphlog._view.curves import Layers, LossCurve
from tests.library.test_whole_run import Data, Model, under_lightning, under_transformers
from tests.support.scripts import logged
from tests.support.watched import Watched

# `truth` gets each update's numbers of one layer, from a copy that is neither scaled nor clipped.
TRUTH = """
    import json
    def flat(tensors): return torch.cat([x.detach().flatten() for x in tensors]).double()
    def rms(values): return values.square().mean().sqrt().item()
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    scaler = (getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler)
    truth, run = [], model
    def loss(update, part=slice(None)):
        return F.cross_entropy(run(X[part]), Y[part]) * (1000 if update == 57 else 1)
    def clip(weights): nn.utils.clip_grad_norm_(weights, 0.01)
    {set_up}
    for update in range(100):
        before = flat(model[0].parameters())
        optimizer.zero_grad()
        {step}
        change = flat(model[0].parameters()) - before
        truth.append([gradient, rms(change) / rms(before), rms(before)])
    json.dump(truth, open("truth.json", "w"))
"""
GRADIENT = "gradient = rms(flat(x.grad for x in model[0].parameters()))"
LOOPS = {
    "clipped": (
        "",
        f"loss(update).backward(); {GRADIENT}; clip(model.parameters()); optimizer.step()",
    ),
    "clipped by value": (
        "",
        f"loss(update).backward(); {GRADIENT};"
        "nn.utils.clip_grad_value_(model.parameters(), 1e-3); optimizer.step()",
    ),
    "scaled": (
        "scaler = scaler('cpu', init_scale=1024.)",
        f"scaler.scale(loss(update)).backward(); scaler.unscale_(optimizer); {GRADIENT};"
        "clip(model.parameters()); scaler.step(optimizer); scaler.update()",
    ),
    "accumulated": (
        "",
        "[loss(update, slice(n, None, 3)).backward() for n in range(3)];"
        f"{GRADIENT}; clip(model.parameters()); optimizer.step()",
    ),
    "by hand": (
        "optimizer = model",
        f"loss(update).backward(); {GRADIENT}; clip(model.parameters());"
        "[x.data.sub_(x.grad) for x in model.parameters()]",
    ),
    "compiled": (
        "run = torch.compile(model, backend='eager')",
        f"loss(update).backward(); {GRADIENT}; clip(model.parameters()); optimizer.step()",
    ),
    "with a second pass at other weights": (
        "def move(by): model[0].weight.data.add_(by)",
        f"loss(update).backward(); move(0.25); loss(update).backward(); {GRADIENT}; move(-0.25);"
        "clip(model.parameters()); optimizer.step()",
    ),
    "a jump of the gradient alone": (
        "def loss(update): return F.cross_entropy(run(X), Y)",
        "loss(update).backward(); model[0].weight.grad *= 1e4 if update == 57 else 1;"
        f"{GRADIENT}; clip(model[0].parameters()); clip(model[2].parameters()); optimizer.step()",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_scripts_curves_are_true(tmp_path, name):
    if name in ("scaled", "compiled") and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch lacks it on a CPU")
    set_up, step = LOOPS[name]
    result = logged(tmp_path, TRUTH.format(set_up=set_up, step=step))
    truth = json.loads((tmp_path / "truth.json").read_text())
    graph = load(tmp_path / "runs/graphlog")
    assert [(x.kind, x.update) for x in graph.findings if x.level == "warning"] == [("spike", 57)]
    assert len(result.warnings) == 1
    for column, curve in enumerate(("gradient_rms", "update_ratio", "weight_rms")):
        assert list(graph.curves[curve]) == ["0", "2"]
        points = dict(graph.curves[curve]["0"])
        assert len(points) >= 24 and min(points) == 0 and max(points) >= 90 and 57 in points
        assert points == pytest.approx({x: truth[x][column] for x in points}, rel=2e-3)


def test_each_model_of_a_gan_has_the_gradient_of_its_own_step(tmp_path):
    script = """
        import json
        maker, critic, truth = mlp(16, 16), mlp(16, 1), []
        steps = [torch.optim.SGD(x.parameters(), 0.01) for x in (critic, maker)]
        for update in range(20):
            maker.requires_grad_(False), critic.requires_grad_(True)
            step(critic(maker(X).detach()).mean() - critic(X).mean(), steps[0])
            gradient = torch.cat([x.grad.flatten() for x in critic[0].parameters()])
            truth.append(gradient.square().mean().sqrt().item())
            maker.requires_grad_(True), critic.requires_grad_(update % 2 == 0)
            step(-critic(maker(X)).mean(), steps[1])
        json.dump(truth, open("truth.json", "w"))
    """
    for options in ([], ["--at", "5"]):
        logged(tmp_path, script, *options)
        truth = json.loads((tmp_path / "truth.json").read_text())
        curves = load(tmp_path / "runs/graphlog").curves["gradient_rms"]
        assert {"maker.0", "maker.3", "critic.0", "critic.3"} <= curves.keys()
        points = dict(curves["critic.0"])
        assert len(points) >= 10
        assert points == pytest.approx({x: truth[x] for x in points}, rel=1e-4)


@pytest.mark.parametrize(("train", "offset"), [(under_lightning, 0), (under_transformers, 1)])
def test_a_callbacks_curves_are_at_its_trainers_steps(tmp_path, train, offset):
    model, truth = Model(), []
    model.head.weight.register_hook(lambda x: truth.append(x.square().sum().item()))
    model.head.bias.register_hook(lambda x: truth.append(x.square().sum().item()))
    train(tmp_path, model, Data(bad=40), 64)
    graph = load(tmp_path)
    (spike,) = (each for each in graph.findings if each.level == "warning")
    assert (spike.update, "update 40 is step 41" in spike.message) == (40, bool(offset))
    head = "head" if offset else "model.head"
    points = {step - offset: value for step, value in graph.curves["gradient_rms"][head]}
    assert {0, 40, 63} <= points.keys()
    expected = {n: math.sqrt(sum(truth[2 * n : 2 * n + 2]) / (16 * 17)) for n in points}
    assert points == pytest.approx(expected, rel=1e-4)
    assert 40 + offset in dict(graph.curves["update_ratio"][head])


def test_results_that_stay_on_a_device_give_the_same_curves(monkeypatch):
    def curves():
        torch.manual_seed(0)
        run = Watched(nn.Sequential(nn.Linear(8, 8)))
        for update in range(5):
            run.model(torch.ones(8)).sum().backward()
            run.update(update, 1.0)
        run.end()
        return [value for each in run.run.curves.values() for _, value in each["0"]]

    at_once = curves()
    monkeypatch.setattr(summaries, "is_immediate", lambda _: False)
    assert len(at_once) == 15
    assert curves() == pytest.approx(at_once)


def test_samples_grow_rarer():
    updates = [1]
    while updates[-1] < 10**6:
        updates.append(updates[-1] + gap_after(updates[-1]))
    assert [sum(x <= n for x in updates) for n in (100, 1000, 10**6)] == [24, 58, 628]


def test_memory_is_flat():
    run = Watched(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    run.write_run, sizes = lambda part: None, []
    tracemalloc.start()
    for update in range(3001):
        run.update(update, 1 + update % 7 / 10, 1.0)
        if update in (1000, 3000):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000


def layers_of(modules, named=()):
    weights = {f"{x}.weight".lstrip("."): WeightNumbers(x, 16, 1.0) for x in modules}
    layers = Layers(16)
    layers.add(named)
    return list(layers.curves(0, weights)["weight_rms"])


def blocks(count):
    return [f"layers.{n}.{part}" for n in range(count) for part in ("attention", "mlp", "norm")]


def test_the_depth_gives_a_few_dozen_curves():
    assert layers_of(["", *blocks(1)]) == ["weight", "layers", "layers.0", *blocks(1)]
    assert layers_of(blocks(32)) == ["layers", *(f"layers.{n}" for n in range(32))]
    deep = layers_of(blocks(500))
    assert (len(deep), deep[1], deep[-1]) == (60, "layers.0", "layers.499")
    assert "layers.7.mlp" in layers_of(blocks(32), named=["layers.7.mlp"])


def test_a_weight_of_few_elements_is_not_given_away():
    assert not any(Layers(16).curves(0, {"a.bias": WeightNumbers("a", 4, 1.0, 1.0, 1.0)}).values())


def test_the_loss_is_thinned_out_and_keeps_its_peaks():
    curve = LossCurve()
    for step in range(100_000):
        curve.add(step, 9.0 if step == 77_777 else 1.0)
    assert len(curve.points) < 2500
    assert [x.step for x in curve.points[:300]] == [*range(300)]
    (peak,) = (x for x in curve.points if x.highest == 9)
    assert 0 <= peak.step - 77_777 < 400


def test_a_callbacks_rerun_in_the_same_process_has_none_of_the_old_warnings(tmp_path):
    for bad, expected in ((20, ["spike"]), (None, [])):
        under_transformers(tmp_path, Model(), Data(bad=bad), 25)
        assert [x.kind for x in load(tmp_path).findings if x.level == "warning"] == expected


def test_a_generator_has_no_point_in_an_update_that_it_sits_out(tmp_path):
    script = """
        maker, critic = mlp(16, 16), mlp(16, 1)
        steps = [torch.optim.SGD(x.parameters(), 0.01) for x in (critic, maker)]
        for update in range(200):
            step(critic(maker(X).detach()).mean() - critic(X).mean(), steps[0])
            if update % 40 == 0:
                step(-critic(maker(X)).mean(), steps[1])
    """
    logged(tmp_path, script)
    curves = load(tmp_path / "runs/graphlog").curves["update_ratio"]
    assert len(curves["critic.0"]) > len(curves["maker.0"]) > 0
    assert all(ratio > 0 for _, ratio in curves["maker.0"])


@pytest.mark.parametrize("is_table", [False, True])
def test_the_change_of_a_large_weight_is_estimated_closely(tmp_path, is_table):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5000, 16) if is_table else nn.Linear(512, 384, bias=False))
    optimizer, truth = torch.optim.Adam(model.parameters()), []
    with watch(tmp_path) as run:
        for _ in range(6):
            before = model[0].weight.detach().clone()
            optimizer.zero_grad()
            model(
                torch.randint(5000, [8]) if is_table else torch.randn(8, 512)
            ).square().mean().backward()
            optimizer.step()
            truth.append(((model[0].weight.detach() - before).norm() / before.norm()).item())
    ratios = [ratio for _, ratio in run.graph.curves["update_ratio"]["0"]]
    assert ratios == pytest.approx(truth[:5], rel=0.03)
