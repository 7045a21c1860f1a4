"""Several losses, modules that return their input, and the names at a box's edges."""

import pytest
import torch
from torch import nn

from fairseq_graphlog import load, record, trace, watch
from fairseq_graphlog._reports.picture.figure import Composer
from tests.support.events import drawn
from tests.support.models import net, rows
from tests.support.paths import false_paths_in_pictures, false_paths_in_tensorboard
from tests.support.scripts import logged


def figure_of(graph, module=""):
    composer = Composer(graph._data)
    return composer.figure(composer.parts.of_module(module), 1, for_page=True)


def gan_step(critic_passes=1, steps_together=False):
    models = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    generator, critic = models.values()
    first, second = (
        torch.optim.Adam(generator.parameters()),
        torch.optim.SGD(critic.parameters(), 0.1),
    )
    noise, real = rows(), rows()
    with record(models) as recording:
        fake = generator(noise)
        for _ in range(critic_passes):
            d_loss = critic(fake.detach()).mean() - critic(real).mean()
            d_loss.backward()
        if not steps_together:
            second.step()
        g_loss = critic(fake).square().mean()
        g_loss.backward()
        first.step()
        if steps_together:
            second.step()
    return recording.graph


def optimizers(board, output):
    return [each.partition(".")[0] for each in board.text(output, "arguments").split(", ")]


def test_each_backward_pass_has_its_own_loss_with_its_line_and_optimizer():
    graph = gan_step()
    board = drawn(graph)
    assert board.children["output"] == {"d_loss", "g_loss"}
    assert [optimizers(board, f"output/{x}_loss") for x in "dg"] == [["SGD"], ["Adam"]]
    d_line, g_line = (int(board.text(f"output/{x}_loss", "source").split(":")[-1]) for x in "dg")
    assert g_line - d_line == 4
    assert "detach" in board.upstream("output/d_loss") - board.upstream("output/g_loss")
    assert false_paths_in_tensorboard(board) == false_paths_in_pictures(graph) == []


def test_a_loss_names_only_the_optimizers_that_its_gradient_reaches():
    board = drawn(gan_step(steps_together=True))
    assert optimizers(board, "output/d_loss") == ["SGD"]
    assert sorted(optimizers(board, "output/g_loss")) == ["Adam", "SGD"]


def test_the_passes_of_one_line_share_a_loss():
    assert drawn(gan_step(critic_passes=2)).children["output"] == {"d_loss", "g_loss"}


def test_the_picture_numbers_the_calls_of_a_critic_and_shows_the_detach():
    labels = [part.label for part in figure_of(gan_step()).leaves()]
    assert [each for each in labels if "critic" in each] == [
        *("critic", "critic (call 2)", "critic (call 3)")
    ]
    assert "detach" in labels


def test_an_idle_dropout_feeds_what_reads_its_result_and_not_what_reads_its_input():
    def forward(self, x):
        x = self.a(x)
        x = self.first(x)
        weights = (x.sin() + x.cos()).softmax(-1)
        dropped = self.second(weights)
        return dropped.exp(), weights.log()

    graph = trace(net(forward, "a", first=nn.Identity(), second=nn.Identity()), rows())
    board = drawn(graph)
    assert {name: board.sources[name] for name in ("sin", "cos", "exp", "log")} == {
        "sin": ["first/identity"],
        "cos": ["first/identity"],
        "exp": ["second/identity"],
        "log": ["softmax"],
    }
    assert false_paths_in_pictures(graph) == []


def test_no_two_tensors_enter_or_leave_a_box_under_one_name():
    def encode(self, x):
        outputs, (hidden, cell) = self.lstm(x)
        return outputs, hidden, cell

    def forward(self, x):
        outputs, hidden, cell = self.encoder(x)
        return outputs + hidden * cell

    graph = trace(net(forward, encoder=net(encode, lstm=nn.LSTM(4, 4))), rows()[:, None])
    assert sorted(part.label for part in figure_of(graph, "encoder").leaves())[1:4] == [
        *("output 0 (outputs)", "output 1 (hidden)", "output 2 (cell)")
    ]


def test_batch_norms_counter_joins_no_two_calls():
    model = net(lambda self, x, y: (self.norm(x), self.norm(y)), norm=nn.BatchNorm1d(4))
    board = drawn(trace(model, (rows(), rows())))
    assert board.upstream(*board.scope("norm(2)")).isdisjoint(board.of_type("add_"))


GAN = """
    generator, critic = nn.Linear(16, 16), nn.Linear(16, 1)
    of_g, of_d = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    def learn(optimizer, overflows):
        if overflows: optimizer.param_groups[0]["params"][0].grad.fill_(float("inf"))
        scaler.step(optimizer)
        {after_each}
    for n in range(14):
        fake = generator(X)
        d_loss = critic(fake.detach()).square().mean() + (critic(X) - 1).square().mean()
        of_d.zero_grad(); scaler.scale(d_loss).backward()
        learn(of_d, n in {critic})
        g_loss = (critic(fake) - 1).square().mean()
        of_g.zero_grad(); scaler.scale(g_loss).backward()
        learn(of_g, n in {generator})
        {after_both}
"""


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it has no scaler for a CPU")
@pytest.mark.parametrize("updates_often", [False, True])
@pytest.mark.parametrize(
    ("critic", "generator"), [({0}, ()), ({3}, ()), ((), {3}), ({3}, {3}), ({8}, {9})]
)
def test_a_scaler_may_skip_one_of_a_gans_steps(critic, generator, updates_often, tmp_path):
    after_each, after_both = ("scaler.update()", "pass")[:: 1 if updates_often else -1]
    assert logged(tmp_path, GAN.format(**locals())).warnings == []
    graph = load(tmp_path / "runs/graphlog")
    assert f"Watched updates 0 to {13 - (critic == generator)}." in graph.summary()
    board = drawn(graph)
    assert board.children["output"] == {"d_loss", "g_loss"}
    assert {x for x in board.children[""] if "criterion" in x} == {"criterion", "criterion(2)"}


def test_the_losses_of_a_critics_several_steps_are_averaged(tmp_path):
    models = nn.Linear(4, 4), nn.Linear(4, 4)

    def learn(model, optimizer, size):
        optimizer.zero_grad()
        (size + 1e-6 * model(rows()).mean()).backward()
        optimizer.step()

    with watch(tmp_path) as run:
        of_critic, of_generator = (torch.optim.Adam(each.parameters()) for each in models)
        for number in range(12):
            learn(models[0], of_critic, 1)
            if number % 3 == 2:
                learn(models[1], of_generator, 10)
    assert [each.mean for each in run.graph._data.run.loss] == pytest.approx([11] * 4, abs=1e-3)


def test_a_head_that_only_one_of_two_optimizers_moves_has_its_numbers(tmp_path):
    model, other = net(lambda self, x: (self.a(x), self.b(x)), "a", "b"), nn.Linear(4, 4)
    first = torch.optim.Adam(model.parameters())
    second = torch.optim.Adam([*model.parameters(), *other.parameters()])
    with watch(tmp_path) as run:
        for _ in range(12):
            first.zero_grad()
            model(rows())[0].square().mean().backward()
            first.step()
            second.zero_grad()
            model(other(rows()))[1].square().mean().backward()
            second.step()
    heads = {name[-1]: x for name, x in run.graph.modules.items() if name.endswith((".a", ".b"))}
    assert heads["a"].update_ratio > 0 and heads["b"].update_ratio > 0
    assert {each.name for each in heads.values()} < run.graph.curves["gradient_rms"].keys()
