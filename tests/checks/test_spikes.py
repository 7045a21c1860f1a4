"""The rule for spikes, on runs whose numbers are given."""

import itertools
import logging
import math
import pickle
import random

import pytest
import torch
from torch import nn

from fairseq_graphlog import watch
from fairseq_graphlog._data.findings import Lead
from fairseq_graphlog._probes.summaries import Reading
from fairseq_graphlog._training.batches import ids_as_text, ids_of
from fairseq_graphlog._training.schedule import Schedule
from tests.support.watched import Watched


def follow(numbers, updates=300, first=0, model=None):
    """`numbers(update)` gives the loss, or that with the norm, the rate and the batch's size."""
    run = Watched(model)
    for update in range(first, first + updates):
        given = numbers(update - first)
        given = given if isinstance(given, tuple) else (given,)
        run.update(update, *given)
    assert b"torch" not in pickle.dumps(run.run)
    return {each.update: each for each in run.end() if each.level == "warning"}


def noise(size=0.1):
    return random.lognormvariate(0, size)


def converging(update):
    """A classifier that has learnt its data, but for a hard batch now and then."""
    is_hard = update > 150 and random.random() < 0.005
    scale = math.exp(-update / 15) + 1e-4
    return (2.0, 15.0) if is_hard else (2.3 * scale * noise(0.5), 3 * scale * noise(0.5))


HEALTHY = {
    "steady": lambda n: (2.5 * noise(), noise(0.3)),
    "a wild start": lambda n: (5.0, 300.0 if n in (2, 7) else noise()),
    "crossing zero": lambda n: 3 - n / 30 + random.gauss(0, 0.3),
    "around zero": lambda n: random.gauss(0, 1),
    "rising through zero": lambda n: -3 + n / 30 + random.gauss(0, 0.1),
    "converging": converging,
    "tiny from the start": lambda n: 1e-3 if n == 90 else 1e-7 * noise(),
    "mostly zero": lambda n: max(random.gauss(-0.2, 0.3), 0.0),
    "two tasks in turn": lambda n: (50 * noise(), 90 * noise()) if n % 2 else (noise(), noise()),
    "a rarer task": lambda n: 50 * noise() if n % 8 == 7 else noise(),
    "tasks at random": lambda n: 50 * noise() if n == 3 or random.random() < 0.3 else noise(),
    "tasks in blocks": lambda n: 50 * noise() if n // 8 % 2 else noise(),
    "an epoch's small last batch": lambda n: (2.0, 16.0, 0.1, 1) if n == 99 else (2, 1, 0.1, 256),
    "a summed loss of a larger batch": lambda n: (
        (32.0, 32.0, 0.1, 64) if n > 50 else (2, 2, 0.1, 4)
    ),
    "overflows": lambda n: (900.0, math.inf) if n % 40 == 39 else (noise(), noise()),
    "a regression on four examples": lambda n: random.gammavariate(2, 1),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_are_quiet(name):
    for seed in range(3):
        random.seed(seed)
        assert follow(HEALTHY[name]) == {}


def test_a_resumed_run_near_zero_may_have_a_hard_batch():
    assert follow(lambda n: (1.5, 8.0) if n == 50 else (0.01, 0.05), first=1000) == {}


SPIKING = {
    "the loss": (lambda n: 121 if n == 50 else 2.5 * noise(), [50]),
    "the norm": (lambda n: (2.5, 40 if n == 50 else noise(0.3)), [50]),
    "early": (lambda n: 121 if n == 10 else 2.5 * noise(), [10]),
    "after a steep fall": (lambda n: 9 if n == 50 else 0.3 + 30 * 0.7**n, [50]),
    "of a converged run": (lambda n: 121 if n == 140 else converging(min(n, 140))[0], [140]),
    "of a negative loss": (lambda n: 500 if n == 50 else -3 * noise(), [50]),
    "among two tasks": (lambda n: 5000 if n == 50 else (1, 50)[n % 2] * noise(), [50]),
    "again and again": (lambda n: 121 if n % 20 == 19 else 2.5 * noise(), [19, 39, 59]),
    "a divergence": (lambda n: 2.5 * 10.0 ** max(n - 49, 0), [50]),
    "a wild divergence": (lambda n: 2.5 if n < 50 else 900 if n == 50 else 900 * noise(3), [50]),
    "a new level, and later": (
        lambda n: 9e3 if n == 250 else (2, 90)[n >= 50] * noise(),
        [50, 250],
    ),
}


@pytest.mark.parametrize("name", SPIKING)
def test_each_spike_is_found_once(name):
    random.seed(0)
    numbers, expected = SPIKING[name]
    assert list(follow(numbers)) == expected


@pytest.mark.parametrize("growth", [1.1, 1.5, 3])
def test_a_gradual_divergence_is_one_spike(growth):
    random.seed(0)
    (update,) = follow(lambda n: 2.5 * growth ** max(n - 50, 0) * noise())
    assert growth ** (update - 50) < 30


@pytest.mark.parametrize(
    ("rate", "words"),
    [
        (lambda n: 0.1, "has not just changed"),
        (lambda n: 0.1 if n < 48 else 5.0, "changed from 0.1 to 5 at update 48"),
        (lambda n: n / 100, "has moved only gradually, from 0.4 at update 40 to 0.5"),
    ],
)
def test_the_message_has_the_jump_the_modules_and_the_rate(rate, words):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    for weight, size in zip(model.parameters(), [1, 1, 0, 0, 3, 3]):
        weight.grad = torch.full_like(weight, size)
    finding = follow(lambda n: (2.5, 30 if n == 50 else 2, rate(n)), 51, model=model)[50]
    assert (finding.kind, finding.level, finding.module) == ("spike", "warning", "1.1")
    assert finding.message == (
        "spike at update 50: the gradient norm jumped from about 2 to 30 (15 times). "
        f"Most of the gradient is in 1.1 (90%), 0 (10%). The learning rate {words}"
    )


def test_numbers_that_arrive_late_are_judged_then_and_nothing_waits_for_them(monkeypatch):
    run, arrived = Watched(), {0}
    monkeypatch.setattr(Reading, "has_arrived", property(lambda self: self._number in arrived))
    for update in range(20):
        run.update(update, loss := 121 if update == 19 else 2 + update / 100)
        assert run.run.last_update in (None, *range(update))
        arrived.add(loss)
    assert run.run.findings == []
    (finding,) = run.end()
    assert finding.message.startswith("spike at update 19")


def test_a_fault_of_ours_is_one_warning(caplog):
    class Unreadable:
        param_groups = None

    run = Watched()
    for update in range(3):
        run.monitor.begin_update(update, dict, [Unreadable()])
    (record,) = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert "training is not affected" in record.message


def test_tokens_are_not_taken_for_ids():
    x, three = torch.ones(2, 3), torch.arange(3)
    assert ids_of({"ids": x.long(), "x": x}) == ids_of({"index": three, "x": x}) == []
    assert ids_as_text(ids_of({"x": x, "idx": three[1:]})) == ["1", "2"]
    assert ids_as_text(ids_of({"de": {"id": three[:1]}, "fr": {"id": ["a"]}})) == ["0", "a"]


def recorded(schedule, updates, spike_at=None):
    tags = []
    for update in updates:
        schedule.begin_step(update)
        if request := schedule.due():
            tags += itertools.compress([request.tag, request.lead_tag], [1, request.lead_tag])
            schedule.done(request)
        if update == spike_at:
            schedule.follow(Lead("spike", update))
    return tags


def test_which_steps_are_recorded():
    history = [None, "update_9", "update_99", "update_999", "update_9999"]
    assert recorded(Schedule(frozenset()), range(12_000)) == history
    assert recorded(Schedule(frozenset()), range(500, 700)) == [None, "update_509", "update_599"]
    assert recorded(Schedule(frozenset()), range(101), 98) == [*history[:3], "spike_98"]
    assert recorded(Schedule(frozenset({5, 31})), range(200), 30) == ["update_5", "update_31"]
    assert recorded(Schedule(frozenset({5})), range(200), 30) == ["update_5"]
    both = recorded(Schedule(frozenset({0, 5}), with_defaults=True), range(200), 30)
    assert both == ["update_0", "update_5", "spike_30", "update_99"]


def test_a_very_noisy_loss_does_not_spike_and_a_jump_far_above_its_noise_does():
    for seed in range(40):
        random.seed(seed)
        assert follow(lambda n: 1e5 if n == 60 else 2 * noise(1), 61).keys() == {60}


@pytest.mark.parametrize("is_task", [lambda n: n % 25 == 5, lambda n: True], ids=["rare", "lasts"])
def test_a_task_that_begins_late_with_its_own_head_is_info(is_task, tmp_path):
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)])
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with watch(tmp_path) as run:
        for n in range(100):
            task, x = n >= 30 and is_task(n), torch.randn(64, 8)
            target = x * (1e4 if n == 90 else 30 if task else 1)
            optimizer.zero_grad()
            (model[1 + task](model[0](x)) - target).square().mean().backward()
            optimizer.step()
    found = [(x.level, x.update) for x in run.graph.findings if "jumped" in x.message]
    assert sorted(found) == [("info", 30), ("warning", 90)]


def test_a_jump_after_a_target_network_is_renewed_is_info(tmp_path):
    model, target = (nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
    target.load_state_dict(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with watch(tmp_path) as run:
        for n in range(90):
            x = torch.randn(64, 8)
            with torch.no_grad():
                target[0].bias.add_(5 * (n in (30, 60)))
                wanted = target(x) + 1
            optimizer.zero_grad()
            (model(x) - wanted).square().mean().backward()
            optimizer.step()
    (found,) = [x for x in run.graph.findings if "jumped" in x.message]
    assert (found.level, found.update) == ("info", 30) and "target" in found.message
