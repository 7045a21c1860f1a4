"""Several losses, modules that return their input, and the names at a box's edges."""

import torch
from torch import nn

from fairseq_graphlog import record, trace
from fairseq_graphlog._reports.picture.figure import Composer
from tests.support.events import drawn
from tests.support.models import net, rows
from tests.support.paths import false_paths_in_pictures, false_paths_in_tensorboard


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
