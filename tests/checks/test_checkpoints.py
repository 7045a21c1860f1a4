"""What a job saves, loads and resumes from."""

import importlib.util
import json

import pytest
import torch

from fairseq_graphlog import load, watch
from tests.support.scripts import checked, line_of, logged

SCRIPT = """
    import math, pickle
    def new(): return nn.Sequential(mlp(16, 32), nn.LayerNorm(32), mlp(32))
    model = new()
    first, average = copy.deepcopy(model), copy.deepcopy(model)
    def save(state): torch.save(state, "model.pt")  # saves
    def part(name): return {{k: v for k, v in model.state_dict().items() if k.startswith(name)}}
    def renamed(prefix): return {{prefix + k: v for k, v in first.state_dict().items()}}
    def put(state, into=model): into.load_state_dict(state, strict=False)  # loads
    {before}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(3):
        for x, y in loader:
            step(F.cross_entropy(model(x), y), optimizer)
            for slow, fast in zip(average.parameters(), model.parameters()):
                slow.data.lerp_(fast.data, 0.01)
        {each_epoch}
    {after}
"""
ADAPTED = (
    "model.insert(0, nn.Sequential(nn.Linear(16, 999), nn.Linear(999, 16)).requires_grad_(False));"
    "average = copy.deepcopy(model)"
)


def train(folder, after="", before="", each_epoch="pass"):
    run = logged(folder, SCRIPT.format(**locals()))
    found = load(folder / "runs/graphlog").findings
    assert run.warnings == [each.message for each in found if each.level == "warning"]
    return [each for each in found if each.kind == "bad checkpoint"]


BAD_SAVES = {
    "an empty state": (["save(part('lora'))"], "wrote an empty state"),
    "one beside the optimizer": (
        ["save({'model': {}, 'optimizer': optimizer.state_dict(), 'epoch': 3})"],
        "wrote an empty state",
    ),
    "shards that were not gathered": (
        ["save({k: v.flatten()[:0] for k, v in part('').items()})"],
        "wrote an empty state",
    ),
    "a copy from before": (["save(first.state_dict())"], "as they were before training"),
    "the same as a module in 16 bits": (["save(first.half())"], "as they were before training"),
    "the frozen part": (
        ["save(part('0.'))", "model[0].requires_grad_(False)"],
        "as they were before training",
    ),
    "the optimizer alone": (["save({'model': optimizer.state_dict()})"], "an optimizer's state"),
    "a base whose trained part was dropped": (
        ["del model[1:]; save(part(''))", "model[0].requires_grad_(False)"],
        "as they were before training",
    ),
    "a new instance": (["save(new().state_dict())"], "another instance of the model"),
    "an adapter without its head": (["save(part('1.'))", ADAPTED], "no saved file holds 3.0, 3.3"),
}


@pytest.mark.parametrize(("arguments", "words"), BAD_SAVES.values(), ids=BAD_SAVES)
def test_a_save_that_lacks_the_weights(arguments, words, tmp_path):
    (found,) = train(tmp_path, *arguments)
    assert (found.level, found.source) == ("warning", line_of(tmp_path, "saves"))
    assert words in found.message


def test_the_warning_does_not_wait_for_the_end(tmp_path):
    run = logged(
        tmp_path,
        SCRIPT.format(before="", each_epoch="save({})", after="print('done', file=sys.stderr)"),
    )
    assert run.err.index("wrote an empty state") < run.err.index("done")


@pytest.mark.skipif(not importlib.util.find_spec("safetensors"), reason="no safetensors")
@pytest.mark.parametrize(("state", "count"), [("first", 1), ("model", 0)])
def test_safetensors(state, count, tmp_path):
    saves = f"save_file({state}.state_dict(), 'model.safetensors'); save({{}})"
    assert len(train(tmp_path, saves, "from safetensors.torch import save_file")) == count


GOOD_SAVES = {
    "the state": ["save(model.state_dict())"],
    "the module": ["save(model); save({})"],
    "nothing": [""],
    "only data": ["save({'losses': torch.rand(9), 'config': {}}); save(first[0][0].weight)"],
    "a second model of the same kind": [
        "model = new(); optimizer = torch.optim.Adam(model.parameters());"
        "[step(F.cross_entropy(model(x), y), optimizer) for x, y in loader]; save(part(''))"
    ],
    "the best of two models": [
        "best = part(''); model = new(); optimizer = torch.optim.Adam(model.parameters());"
        "[step(F.cross_entropy(model(x), y), optimizer) for x, y in loader]; save(best)"
    ],
    "an average in half precision": ["save(average.half().state_dict()); save({})"],
    "an earlier state": [
        "save(best); save({})",
        "",
        "if not epoch: best = copy.deepcopy(part(''))",
    ],
    "an average that lags in one layer": ["save({**part(''), '0.0.weight': first[0][0].weight})"],
    "the trained part": ["save(part('2.'))", "model[:2].requires_grad_(False)"],
    "a reference first": ["save(part(''))", "", "epoch or save(first.state_dict())"],
    "one flat vector": ["save({}); save(nn.utils.parameters_to_vector(model.parameters()))"],
    "transposed": ["save({k: v.t() for k, v in part('').items()}); save({})"],
    "transposed, and all square": [
        "save({k: v.t().contiguous() for k, v in part('').items() if v.shape == (32, 32)})",
        "model.insert(1, nn.Sequential(*[nn.Linear(32, 32) for _ in range(4)]));"
        "average = copy.deepcopy(model)",
    ],
    "by pickle": ["save({}); pickle.dumps(model.state_dict())"],
    "merged into frozen weights": [
        "model[0][0].weight += 0.01; save(part('0.'))",
        "model[0].requires_grad_(False)",
    ],
}


@pytest.mark.parametrize("arguments", GOOD_SAVES.values(), ids=GOOD_SAVES)
def test_other_saves_are_quiet(arguments, tmp_path):
    assert train(tmp_path, *arguments) == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_model_may_be_saved_in_another_format(tmp_path):
    assert train(tmp_path, "save(optimizer.state_dict()); torch.jit.script(model).save('x')") == []


def test_a_backbone_alone_is_info(tmp_path):
    (found,) = train(tmp_path, "save(part('0.'))")
    assert (found.level, found.affected) == ("info", ("2.0.weight", "2.3.weight"))


@pytest.mark.parametrize(
    ("loads", "words"),
    [
        ("put(renamed('module.'))", "it has `module.0.0.weight`, where the model has `0.0.weight`"),
        ("put({'model': renamed(''), 'epoch': 3})", "it has `model`"),
        ("put(renamed('')); put({'lora_a': X})", "it has `lora_a`"),
        ("put(renamed('module.')); put(renamed(''))", None),
        ("put({'model': renamed('')}); put(renamed(''))", None),
        ("put(renamed('')); put(renamed(''), model[1])", None),
        ("put(part('0.'))", None),
        ("put(renamed('module.')); put(renamed(''), average)", "it has `module.0.0.weight`"),
        ("put({'gain': X[0]}); put({'weight': X[0]}, nn.LayerNorm(16))", None),
    ],
)
def test_a_load_that_matches_no_key(loads, words, tmp_path):
    found = train(tmp_path, before=loads)
    assert [(x.source, x.update, words in x.message) for x in found] == [
        (line_of(tmp_path, "loads"), 0, True)
    ] * bool(words)


RESUME = """
    model = mlp()
    def build():
        optimizer = torch.optim.{optimizer}
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: {schedule})
    def fit(updates):
        for x, y in (list(loader) * 9)[:updates]:
            step(F.cross_entropy(model(x), y), optimizer)
            scheduler.step()
    optimizer, scheduler = build()
    fit({updates})
    states = optimizer.state_dict(), scheduler.state_dict()
    optimizer, scheduler = build()
    optimizer.load_state_dict(states[0])  # resumes
    {restore}
    fit(24)
"""
ADAM, SGD = "Adam(model.parameters())", "SGD(model.parameters(), 0.01, 0.9)"
WARM_UP, WHOLE = "min((n + 1) / 20, 1)", "scheduler.load_state_dict(states[1])"


@pytest.mark.parametrize(
    ("optimizer", "schedule", "updates", "restore", "is_broken"),
    [
        (ADAM, WARM_UP, 40, "", True),
        (SGD, WARM_UP, 40, "", True),
        (ADAM, "min((n // 4 + 1) / 5, 1)", 60, "", True),  # in stairs
        (ADAM, "min(0.3 + n / 20, 1)", 60, "", True),
        (ADAM, "min((n + 1) / 10, 0.92**n * 2)", 48, "scheduler.step()", True),  # it had decayed
        (ADAM, WARM_UP, 40, WHOLE, False),
        (SGD, "(n + 1) / 99", 6, WHOLE, False),  # in the middle of the warm-up
        (ADAM, "0.01 + abs((n + 20) % 40 - 20) / 20", 40, WHOLE, False),  # where a cycle turns
        (ADAM, "0.01 + abs((n + 20) % 40 - 20) / 20", 39, WHOLE, False),
        (ADAM, "1 - n % 20 / 20", 38, WHOLE, False),  # warm restarts
        (ADAM, "min((n % 40 + 1) / 10, 1 - n % 40 / 80)", 40, WHOLE, False),  # each with a warm-up
        (ADAM, WARM_UP, 40, f"{WHOLE}; scheduler.base_lrs = [1e-4]", False),
    ],
)
def test_a_resume_that_warms_up_again(optimizer, schedule, updates, restore, is_broken, tmp_path):
    run = logged(tmp_path, RESUME.format(**locals()))
    assert len(run.warnings) == is_broken
    for message in run.warnings:
        assert line_of(tmp_path, "resumes") in message and "warms up again" in message


@pytest.mark.parametrize(
    ("kind", "options"), [("Adam", {}), ("SGD", {}), ("SGD", {"momentum": 0.5})]
)
def test_a_resumed_script_counts_on_and_keeps_the_first_jobs_report(kind, options, tmp_path):
    def job(start, factor):
        optimizer = getattr(torch.optim, kind)(model.parameters(), 1e-4, **options)
        with watch(tmp_path) as run:
            optimizer.load_state_dict(dict(optimizer.state_dict()))  # as accelerate does
            if start:
                optimizer.load_state_dict(start)
            for update in range(30):
                optimizer.zero_grad()
                (model(torch.randn(64, 4)).square().mean() * factor(update)).backward()
                optimizer.step()
        return optimizer.state_dict(), run.graph

    model = torch.nn.Sequential(torch.nn.Linear(4, 8))
    state, _ = job(None, lambda update: 1000 if update == 20 else 1)
    _, graph = job(state, lambda update: 1)
    assert [(each.kind, each.update) for each in graph.findings] == [("spike", 20)]
    assert "Watched updates 0 to 59" in graph.summary()
    assert {0, 30} < dict(graph.curves["gradient_rms"]["0"]).keys()
    assert "Watched updates 0 to 29" in job(None, lambda update: 1)[1].summary()


def test_a_resume_is_seen_in_an_optimizer_at_the_address_of_a_freed_one(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8))
    for resumes in (False, True):
        with watch(tmp_path) as run:
            state = torch.optim.SGD(model.parameters(), 1e-4).state_dict()
            optimizer = torch.optim.SGD(model.parameters(), 1e-4)
            if resumes:
                optimizer.load_state_dict(state)
            for _ in range(5):
                optimizer.zero_grad()
                model(torch.randn(64, 4)).square().mean().backward()
                optimizer.step()
    assert "Watched updates 0 to 9" in run.graph.summary()


def test_check_goes_on_until_it_can_tell_and_says_what_it_covered(tmp_path):
    script = """
        model = mlp()
        model.load_state_dict({"module.0.bias": X}, strict=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        state = {n: {"momentum_buffer": 0 * x.data} for n, x in enumerate(model.parameters())}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for n, (x, y) in enumerate(loader):
            optimizer.param_groups[0]["lr"] = (n // 2 + 1) / 100
            step(F.cross_entropy(model(x), y), optimizer)
            torch.save(model.state_dict(), "model.pt")
    """
    report = json.loads(checked(tmp_path, script, "--format", "json").out)
    load_finding, resume = (each["message"] for each in report["findings"])
    assert "matched none" in load_finding and "warms up again: 0.01, 0.02, 0.03" in resume
    covered = {each["what"] for each in report["coverage"] if each["checked"]}
    assert covered >= {"loaded keys", "the resumed learning rate", "saved weights"}
    assert report["coverage"][-1]["what"] == "validation, and later updates"
