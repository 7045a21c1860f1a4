"""Validation in train mode or on the training data is named, and its look-alikes are quiet."""

import types

import pytest
import torch

from fairseq_graphlog import load
from fairseq_graphlog._checks.beside import coverage
from fairseq_graphlog._data.beside import Beside, Evaluation
from fairseq_graphlog._data.updates import Line
from fairseq_graphlog._probes.fingerprints import Hasher, snapshot
from fairseq_graphlog._training.beside import examples
from fairseq_graphlog._training.beside.calls import Calls
from tests.support.scripts import line_of, logged

LOOP = """
    from torch.utils.data import DataLoader, Subset, TensorDataset
    VX, VY = torch.randn(48, 16), torch.randint(4, (48,))
    valid = DataLoader(TensorDataset(VX, VY), 12)
    model = mlp()
    normed = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    def loss(x, y): return F.cross_entropy(model(x), y)
    def score(batches, net=None):
        with torch.no_grad():
            return sum((net or model)(x).mean() for x, _ in batches)  # scores
    class Net(nn.Module):
        def __init__(self, drop):
            super().__init__()
            self.encoder, self.decoder, self.drop = mlp(16, 16), mlp(), drop
        def forward(self, x): return self.decoder(self.drop(self, self.encoder(x)))
    {set_up}
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(4):
        model.train()
        for x, y in {batches}:
            step(loss(x, y), optimizer)
        {validation}
    {end}
"""
RELOAD = "model.load_state_dict(model.state_dict())"
SLICES = "zip(X.split(8), Y.split(8))"
EVAL = "model.eval(); "
NOISY = "loader.collate_fn = lambda x, f=loader.collate_fn: [f(x)[0] + torch.randn(16), f(x)[1]]"
TEACHER = "teacher = mlp(); loss = lambda x, y: score([(x, y)], teacher) * model(x).mean()"


def train(folder, validation, set_up="", end="", batches="loader"):
    run = logged(folder, LOOP.format(**locals()))
    found = load(folder / "runs/graphlog").findings
    assert run.warnings == [each.message for each in found if each.level == "warning"]
    return found


# The arguments of `train`; then the module to blame, and words of the message.
WRONG_MODE = {
    "no eval()": (["score(valid)"], "", "the model in train mode: dropout is on in 2"),
    "batch norm": (["score(valid)", "model = normed"], "", "batch norm in 1 learns from its data"),
    "one call, and no loader": (["score([(VX, VY)])", "", "", SLICES], "", "dropout is on in 2"),
    "no no_grad either": (["[model(x).mean() for x, _ in valid]"], "", "dropout is on in 2"),
    "only the final test": (
        [EVAL + "score(valid)", "", "model.train(); score(valid)"],
        "",
        "on in 2",
    ),
    "late, and with no sign": (["epoch > 2 and score([(VX, VY)])", "", "", SLICES], "", "on in 2"),
    "through forward": (
        [
            "score(valid, model.forward)",
            "model = Net(lambda net, h: net.last(h)); model.encoder[2].p = 0;"
            "model.decoder[2].p = 0; model.last = nn.Dropout()",
        ],
        "",
        "dropout is on in last",
    ),
    "a copy": (["score(valid, copy.deepcopy(model))"], "", "Sequential in train mode"),
    "eval() of one part": (
        ["model.encoder.eval(); score(valid)", "model = Net(lambda _, h: h)"],
        "decoder",
        "with decoder in train mode: dropout is on in decoder.2.",
    ),
    "a dropout that is no submodule": (
        [EVAL + "score(valid)", "model = Net(lambda _, h: nn.Dropout()(h))"],
        "",
        "It is no submodule",
    ),
    "a function": (
        [
            "model.encoder.eval(); model.decoder.eval(); score(valid)",
            "model = Net(lambda net, h: F.dropout(h, 0.5, net.training))",
        ],
        "",
        "dropout is on in the model's own code",
    ),
    "after each update": (
        ["score([(VX, VY)])", "", "", "[(X[epoch::4], Y[epoch::4])]"],
        "",
        "dropout is on in 2",
    ),
}


@pytest.mark.parametrize(("arguments", "module", "words"), WRONG_MODE.values(), ids=WRONG_MODE)
def test_validation_in_train_mode_is_named(arguments, module, words, tmp_path):
    (found,) = [each for each in train(tmp_path, *arguments) if each.level == "warning"]
    assert (found.kind, found.module) == ("wrong mode", module)
    assert words in found.message
    if "score" in arguments[0] and "forward" not in arguments[0]:
        assert found.source == line_of(tmp_path, "scores")


REPEATED = {
    "the training loader": [EVAL + "score(loader)"],
    "the same, with augmentation": [EVAL + "score(loader)", NOISY],
    "a copy in other batches": [EVAL + "score(DataLoader(TensorDataset(X.clone(), Y), 20))"],
    "a part that was not taken out": [EVAL + "score([(X[:30], Y)])", "", "", SLICES],
    "it chooses the model for a real test": [EVAL + "score(loader)", "", f"{RELOAD}; score(valid)"],
    "without no_grad": [EVAL + "[model(x).mean() for x in X.split(32)]"],
}


@pytest.mark.parametrize("arguments", REPEATED.values(), ids=REPEATED)
def test_validation_on_the_training_data_is_named(arguments, tmp_path):
    (found,) = train(tmp_path, *arguments)
    assert (found.kind, found.level) == ("repeated data", "warning")
    assert "each of 4 times" in found.message


HEALTHY = {
    "plain": [EVAL + "score(valid)"],
    "a model that has no mode": ["score(valid)", "model[2].p = 0"],
    "Monte Carlo dropout, batch by batch": ["score([x for x in valid for _ in range(4)])"],
    "Monte Carlo dropout, pass by pass": ["[score(valid) for _ in range(4)]"],
    "Monte Carlo dropout in one batch": ["score([(VX.repeat(4, 1), VY)])"],
    "an argument controls the dropout": [
        EVAL + "model.training = True; score(valid)",
        "model = Net(lambda _, h: F.dropout(h, 0.5, h.requires_grad))",
    ],
    "a teacher": ["", TEACHER],
    "a teacher that begins late": ["if epoch == 2: " + TEACHER],
    "statistics renewed by torch": [
        "torch.optim.swa_utils.update_bn(valid, model)",
        "model = normed",
    ],
    "statistics renewed by hand": ["for x, _ in valid: model(x)", "model = normed"],
    "both splits": [EVAL + "[score(each) for each in (loader, valid)]"],
    "both splits without loaders": [EVAL + "score([(X, Y), (VX[:4], VY)])", "", "", SLICES],
    "real validation is rarer": [EVAL + "score(loader); epoch == 2 and score(valid)"],
    "pictures of one batch": [EVAL + "score([(X[:8], Y)])"],
    "one graph in each update": [EVAL + "score([(X, Y)])", "", "", "[(X, Y)] * 4"],
    "cross-validation": [
        EVAL + "score([(X[epoch::4], Y)])",
        "others = lambda k: [(X[i::4], Y[i::4]) for i in range(4) if i != k]",
        "",
        "others(epoch)",
    ],
    "each rollout, once it is trained on": [
        EVAL + "score([(X[epoch::4], Y)])",
        "",
        "",
        "zip(X[epoch::4].split(4), Y.split(4))",
    ],
    "our own passes": ["fairseq_graphlog.trace(model, VX)", "import fairseq_graphlog"],
}


@pytest.mark.parametrize("arguments", HEALTHY.values(), ids=HEALTHY)
def test_look_alikes_are_quiet(arguments, tmp_path):
    assert train(tmp_path, *arguments) == ()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([EVAL + "model[2].train(); score(valid)"], "Only such layers are in train mode"),
        (["", "", EVAL + "score(loader)"], "the one time that it ran"),
        ([EVAL + "epoch < 3 and score(loader)"], "got the training loader"),  # as for pseudo-labels
        ([EVAL + "score(loader)", "", "score(valid)"], "got the training loader"),
        (["score(valid); model.eval(); score(valid)", "model = normed"], "renew the statistics"),
    ],
)
def test_what_may_be_meant_is_info(arguments, words, tmp_path):
    (found,) = train(tmp_path, *arguments)
    assert found.level == "info" and words in found.message


@pytest.mark.parametrize(("trained", "is_checked"), [(0.0, True), (None, False)])
def test_examples_count_as_checked_only_if_they_were_compared(trained, is_checked):
    seen = Beside()
    calls = Calls(seen)
    calls._examples = types.SimpleNamespace(wants_training=False)
    calls._add(True, Evaluation(1, Line(), "", True, True, True, trained=trained))
    covered = {each.what: each.is_checked for each in coverage(seen)}
    assert covered["validation's examples"] == is_checked


def test_a_comment_accepts_it(tmp_path):
    validation = "[model(x).mean() for x, _ in valid]  # graphlog: ignore[wrong mode]"
    (found,) = train(tmp_path, validation)
    assert found.message.startswith("accepted by a comment")


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torch is old")
@pytest.mark.parametrize("batches", ["loader", "list(loader)[: 2 + (epoch == 3)]"])  # 9 updates
def test_a_compiled_model_is_watched_and_can_be_exported(batches, tmp_path):
    set_up = "plain = Net(lambda _, h: h); model = torch.compile(plain, backend='eager')"
    end = "score(valid, plain.eval()); torch.export.export(plain, (VX,), strict=True)"
    (found,) = train(tmp_path, "score(valid)", set_up, end, batches)
    assert "dropout is on in encoder.2, decoder.2" in found.message


def test_no_module_is_hooked_after_the_first_epochs(tmp_path):
    hooks = "nn.modules.module._global_forward_pre_hooks"
    batches = f"(b for i, b in enumerate(loader) if not (epoch == 3 and i and {hooks} and 1 / 0))"
    assert train(tmp_path, EVAL + "score(valid)", batches=batches) == ()


@pytest.mark.parametrize("pad", [0, 1, -100, 99])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_fingerprint_and_any_token_does(pad, side):
    rows = [torch.randint(2, 50, [length]) for length in (3, 9, 5, 7)]
    hasher = Hasher()

    def fingerprints(rows, width):
        ends = [(width - len(x), 0)[:: 1 if side == "left" else -1] for x in rows]
        tokens = torch.stack([torch.nn.functional.pad(*x, value=pad) for x in zip(rows, ends)])
        return hasher.of_examples(snapshot({"tokens": tokens, "mask": tokens != pad}))

    first = fingerprints(rows, 12)
    assert len(set(first)) == 4 and fingerprints(rows[::-1], 9) == first[::-1]
    assert fingerprints([rows[1].roll(1)], 9)[0] not in first


def test_fingerprints_are_salted_and_bounded():
    batch = snapshot(torch.randn(40_000, 3))
    assert set(Hasher().of_examples(batch)).isdisjoint(Hasher().of_examples(batch))
    seen = Beside()
    known = examples.Examples(seen)
    for _ in range(3):
        known.add_training(snapshot(torch.randn(40_000, 3)))
    known.advance(waits=True)
    assert len(known._trained.kept) <= 1 << 14
    assert seen.trained_examples == pytest.approx(120_000, rel=0.05)


USERS = {
    "rows of ratings": "X = (torch.rand(64, 400) < 0.05).float(); model = mlp(400)",
    "ids": "X = torch.arange(2, 66); model = nn.Sequential(nn.Embedding(66, 16), mlp())",
}


@pytest.mark.parametrize("set_up", USERS.values(), ids=USERS)
def test_users_who_are_scored_on_other_labels_are_info(set_up, tmp_path):
    validation = EVAL + "score(zip(X.split(16), Y.flip(0).split(16)))"
    (found,) = [x for x in train(tmp_path, validation, set_up, "", SLICES) if x.kind != "not run"]
    assert found.level == "info" and "labels are held out" in found.message
