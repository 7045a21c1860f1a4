"""Models that leak, each with a healthy twin, and healthy models that look as if they did."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

PAD = 1
CAUSAL = {"causal": "text"}
PADDED = {"padding": {"text": PAD}}
BOTH = {**CAUSAL, **PADDED}
ATTENTION = "multi_head_attention_forward"


class Case(NamedTuple):
    model: nn.Module
    batch: Any
    options: dict
    kind: str = ""
    module: str = ""
    op: str = ""


def net(forward, **parts):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in {"embed": nn.Embedding(40, 16), "head": nn.Linear(16, 16), **parts}.items():
        setattr(model, name, part)
    return model


def attention(**options):
    return nn.TransformerEncoderLayer(16, 2, 32, **{"batch_first": True, **options})


def tokens(size=3, length=7):
    return torch.randint(4, 40, (size, length))


def ragged(left=False, lengths=(7, 5, 2)):
    text = tokens(len(lengths)).masked_fill(torch.arange(7) >= torch.tensor(lengths)[:, None], PAD)
    return text.flip(1) if left else text


def later(length, offset=1):
    return torch.ones(length, length, dtype=torch.bool).triu(offset)


def attend(x, hidden):
    scores = (x @ x.transpose(1, 2) / 16).masked_fill(hidden, -1e4)
    return scores.softmax(-1) @ x


def leak_no_causal_mask(broken):
    def forward(self, text):
        mask = later(text.shape[1])
        return self.second(self.first(self.embed(text), mask), None if broken else mask)

    model = net(forward, first=attention(), second=attention())
    return Case(model, tokens(), CAUSAL, "future leak", "second.self_attn", ATTENTION)


def leak_mask_off_by_one(broken, dtype=torch.float32, size=3, length=7):
    def forward(self, text):
        return self.head(attend(self.embed(text), later(text.shape[1], 1 + broken)))

    return Case(net(forward).to(dtype), tokens(size, length), CAUSAL, "future leak", "", "softmax")


def leak_mask_off_by_one_in_bfloat16(broken):
    return leak_mask_off_by_one(broken, torch.bfloat16)


def leak_mask_off_by_one_with_all_axes_alike(broken):
    return leak_mask_off_by_one(broken, size=16, length=16)


def leak_mask_off_by_one_in_a_long_batch_of_one(broken):
    return leak_mask_off_by_one(broken, size=1, length=300)


def leak_mask_after_the_softmax(broken):
    def forward(self, text):
        x, hidden = self.embed(text), later(text.shape[1])
        if broken:
            return (x @ x.transpose(1, 2) / 16).softmax(-1).masked_fill(hidden, 0) @ x
        return attend(x, hidden)

    return Case(net(forward), tokens(), CAUSAL, "future leak", "", "softmax")


def leak_centred_convolution(broken):
    def forward(self, frames):
        return self.conv(frames.transpose(1, 2))[..., : frames.shape[1]]

    model = net(forward, conv=nn.Conv1d(16, 8, 3, padding=1 if broken else 2))
    return Case(model, torch.randn(3, 9, 16), {"causal": "frames"}, "future leak", "conv", "conv1d")


def leak_norm_over_time(broken):
    def forward(self, text):
        x = self.embed(text)
        return self.norm(x.transpose(1, 2)).permute(2, 0, 1) if broken else x.transpose(0, 1)

    return Case(
        net(forward, norm=nn.GroupNorm(1, 16)),
        tokens(),
        CAUSAL,
        "future leak",
        "norm",
        "group_norm",
    )


def leak_two_way_lstm_with_flat_logits(broken):
    def forward(self, text):
        states, last = self.lstm(self.embed(text))
        return {
            "state": last,
            "logits": self.head(states[..., :16]).flatten(0, 1) + states[..., -1:].flatten(0, 1),
        }

    model = net(forward, lstm=nn.LSTM(16, 16, batch_first=True, bidirectional=broken))
    return Case(model, tokens(length=16), CAUSAL, "future leak", "lstm", "lstm")


def leak_within_pairs_of_positions(broken):
    def forward(self, text):
        x = self.embed(text).transpose(1, 2)
        coarse = self.pool(x if broken else F.pad(x, (1, -1)))
        return x + coarse.repeat_interleave(2, 2)

    model = net(forward, pool=nn.AvgPool1d(2))
    return Case(model, tokens(length=8), CAUSAL, "future leak", "", "repeat_interleave")


def leak_in_a_model_of_fixed_length(broken):
    def forward(self, text):
        return (self.mix.weight if broken else self.mix.weight.tril()) @ self.embed(text)

    return Case(net(forward, mix=nn.Linear(7, 7)), tokens(), CAUSAL, "future leak", "", "matmul")


def leak_batch_first_forgotten(broken, batch=None):
    model = net(
        lambda self, text: self.head(self.block(self.embed(text))),
        block=attention(batch_first=not broken),
    )
    batch = tokens() if batch is None else batch
    return Case(model, batch, {}, "batch leak", "block.self_attn", ATTENTION)


def leak_batch_first_forgotten_in_a_batch_of_one(broken):
    return leak_batch_first_forgotten(broken, tokens(1))


def leak_batch_first_forgotten_on_zeros(broken):
    return leak_batch_first_forgotten(broken, torch.zeros(4, 4, dtype=torch.long))


def leak_view_for_a_transpose(broken):
    def forward(self, text):
        x = self.embed(text)
        x = x.view(x.shape[1], len(x), 16) if broken else x.transpose(0, 1)
        return self.head(x).transpose(0, 1)

    return Case(net(forward), tokens(), {}, "batch leak", "", "view")


def leak_softmax_over_the_batch(broken):
    model = nn.Sequential(nn.Linear(16, 16), nn.Softmax(0 if broken else 1), nn.Linear(16, 4))
    return Case(model, torch.randn(24, 16), {}, "batch leak", "1", "softmax")


def leak_norm_without_running_statistics(broken):
    norm = nn.BatchNorm2d(4, track_running_stats=not broken)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Flatten(), nn.Linear(144, 5))
    return Case(model, torch.randn(3, 3, 8, 8), {}, "batch leak", "1", "batch_norm")


def leak_into_the_second_result_of_a_dict_batch(broken):
    def forward(self, batch):
        x = self.head(batch["features"])
        return {"first": x, "second": x / x.norm(dim=0 if broken else 1, keepdim=True)}

    return Case(net(forward), {"features": torch.randn(5, 16)}, {}, "batch leak", "", "div")


def leak_into_selected_tokens(broken):
    def forward(self, text, chosen):
        return self.block(self.embed(text))[chosen]

    model = net(forward, block=attention(batch_first=not broken))
    batch = (tokens(), torch.arange(21).view(3, 7) % 4 == 1)
    return Case(model, batch, {}, "batch leak", "block.self_attn", ATTENTION)


def leak_padding_not_masked(broken, batch=None, dtype=torch.float32):
    def forward(self, text):
        return self.block(self.embed(text), src_key_padding_mask=None if broken else text == PAD)

    model = net(forward, block=attention()).to(dtype)
    batch = tokens() if batch is None else batch
    return Case(model, batch, PADDED, "padding leak", "block.self_attn", ATTENTION)


def leak_left_padding_not_masked(broken):
    return leak_padding_not_masked(broken, ragged(left=True))


def leak_padding_not_masked_in_float16(broken):
    return leak_padding_not_masked(broken, ragged(), torch.float16)


def leak_mean_over_padding(broken):
    def forward(self, text, mask):
        x = self.embed(text) * mask[..., None]
        return self.head(x.mean(1) if broken else x.sum(1) / mask.sum(1, keepdim=True))

    text = ragged()
    options = {"padding": {"text": PAD, "mask": 0}}
    return Case(
        net(forward), {"text": text, "mask": text != PAD}, options, "padding leak", "", "mean"
    )


def leak_with_a_mask_that_was_not_named(broken):
    return leak_mean_over_padding(broken)._replace(options=PADDED)


def leak_last_state_read_after_the_padding(broken):
    def forward(self, text, lengths):
        x = self.embed(text)
        if not broken:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return self.head(self.gru(x)[1][0])

    model = net(forward, gru=nn.GRU(16, 16, batch_first=True))
    return Case(model, (ragged(), torch.tensor([7, 5, 2])), PADDED, "padding leak", "gru", "gru")


def leak_with_a_mask_made_from_lengths(broken):
    def forward(self, frames, lengths):
        is_padding = torch.arange(lengths.max()) >= lengths[:, None]
        x = self.head(frames).masked_fill(is_padding[..., None], 0)
        return self.block(x, src_key_padding_mask=None if broken else is_padding).transpose(0, 1)

    batch = (torch.randn(3, 7, 16), torch.tensor([7, 5, 2]))
    options = {"padding": {"frames": 0.0}}
    model = net(forward, block=attention())
    return Case(model, batch, options, "padding leak", "block.self_attn", ATTENTION)


def leak_positions_that_count_left_padding(broken):
    def forward(self, text):
        places = (torch.ones_like(text) if broken else text != PAD).cumsum(1)
        return self.head(self.embed(text) + self.place(places))

    model = net(forward, place=nn.Embedding(20, 16))
    return Case(model, ragged(left=True), PADDED, "padding leak", "", "add")


def leak_padding_in_a_batch_of_the_greatest_length(broken):
    def forward(self, text):
        x = self.embed(text) + self.place.weight[: text.shape[1]]
        return self.block(x, src_key_padding_mask=None if broken else text == PAD)

    model = net(forward, place=nn.Embedding(7, 16), block=attention())
    return Case(model, tokens(), PADDED, "padding leak", "block.self_attn", ATTENTION)


def leak_padding_counted_in_the_loss(broken):
    def forward(self, text):
        return F.cross_entropy(self.embed(text).mT, text % 16, ignore_index=-100 if broken else PAD)

    return Case(net(forward), ragged(), PADDED, "padding leak", "", "cross_entropy")


def leak_under_dropout_that_stays_on(broken):
    def forward(self, text):
        return attend(F.dropout(self.embed(text), 0.5), later(text.shape[1], 1 + broken))

    return Case(net(forward), tokens(), BOTH, "future leak", "", "softmax")


def leak_norm_over_a_padded_waveform(broken):
    def forward(self, sound):
        frames = self.conv(sound[:, None])
        return self.norm(frames) if broken else frames

    model = net(forward, conv=nn.Conv1d(1, 4, 40, 40), norm=nn.GroupNorm(4, 4))
    options = {"padding": {"sound": 0}}
    return Case(model, torch.randn(2, 800), options, "padding leak", "norm", "group_norm")


def leak_ahead_of_a_table_of_relative_positions(broken):
    def forward(self, text):
        length = text.shape[1]
        table = self.place.weight[20 - length : 19 + length]
        x = self.conv((self.embed(text) * (text != PAD if not broken else text > 0)[..., None]).mT)
        return (x.mT @ table.T)[..., length - 1]

    model = net(forward, place=nn.Embedding(39, 16), conv=nn.Conv1d(16, 16, 3, padding=1))
    return Case(model, tokens(), PADDED, "padding leak", "conv", "conv1d")


def leak_last_state_as_the_main_result(broken):
    def forward(self, text):
        states, last = self.gru(self.embed(text))
        return (last[0], states) if broken else (states, last[0])

    model = net(forward, gru=nn.GRU(16, 16, batch_first=True))
    return Case(model, tokens(), PADDED, "padding leak", "gru", "gru")


def leak_through_a_memory_that_is_read_too_late(broken):
    def forward(self, text):
        x, past = self.embed(text), self.memory[0]
        self.memory = [torch.cat([past, x], 1)[:, -9:].detach()]
        return self.head(x + (self.memory[0] if broken else past).mean(1, keepdim=True))

    model = net(forward, memory=[torch.randn(3, 9, 16)])
    return Case(model, tokens(), CAUSAL, "future leak", "", "add")


def fine_state_of_an_lstm():
    def forward(self, text):
        states, last = self.lstm(self.embed(text))
        return self.head(states), last

    return Case(net(forward, lstm=nn.LSTM(16, 16, 2, batch_first=True)), ragged(), BOTH)


def fine_state_that_has_taken_one_more_step():
    def forward(self, text):
        state, outputs = torch.zeros(len(text), 16), []
        for x in self.embed(text).unbind(1):
            outputs.append(x + state)
            state = state * self.head.bias.sigmoid() + x.tanh()
        return torch.stack(outputs, 1), state

    return Case(net(forward), tokens(), BOTH)


def fine_state_of_linear_attention():
    def forward(self, text):
        x = self.embed(text)
        keys = self.head(x)
        return (x @ keys.mT).tril() @ x, keys.mT @ x

    return Case(net(forward), tokens(), BOTH)


def fine_cache_of_the_last_positions():
    def forward(self, text):
        x = self.embed(text)
        return self.head(x), {"short": x[:, -3:].clone(), "not yet full": x[:, -8:].detach()}

    return Case(net(forward), tokens(), BOTH)


def fine_memory_that_is_passed_in_and_handed_back():
    def forward(self, text, memory):
        x = self.embed(text)
        return self.head(x + memory[0].mean(0)[:, None]), [
            torch.cat([memory[0], x.transpose(0, 1)])[-9:]
        ]

    return Case(net(forward), (tokens(), [torch.randn(9, 3, 16)]), BOTH)


def fine_memory_that_the_first_call_starts():
    def forward(self, text):
        x = self.embed(text)
        past = self.memory or [torch.zeros(len(x), 64, 16)]
        self.memory = [torch.cat([past[0], x], 1)[:, -64:]]
        return self.head(x + past[0].mean(1, keepdim=True))

    return Case(net(forward, memory=None), tokens(), BOTH)


def fine_flat_scores_with_infinities_that_follow_the_input():
    def forward(self, text):
        return (
            self.embed(text).masked_fill(F.one_hot(text % 16, 16).bool(), -torch.inf).flatten(0, 1)
        )

    return Case(net(forward), tokens(), BOTH)


def fine_batch_norm_and_dropout():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
    return Case(model, torch.randn(24, 16), {})


def fine_scores_of_all_pairs():
    model = net(lambda self, images, texts: self.head(images) @ texts.T)
    return Case(model, (torch.randn(4, 16), torch.randn(4, 16)), {})


def fine_statistics_with_as_many_entries_as_the_batch():
    def forward(self, text):
        x = self.embed(text)
        return x, x.mean((0, 1)), x.square().mean(), x[:, -1] * (text[:, -1:] < 0)

    return Case(net(forward), tokens(16, 16), BOTH)


def fine_summary_as_wide_as_the_input_is_long():
    model = net(lambda self, text: (self.embed(text), self.embed(text).mean(1)))
    return Case(model, tokens(length=16), CAUSAL)


def fine_padded_positions_that_attend_to_everything():
    def forward(self, text):
        return attend(self.embed(text), later(text.shape[1]) | (text == PAD)[:, None])

    return Case(net(forward), ragged(left=True, lengths=(3, 5, 4)), BOTH)


def fine_left_padding_that_was_not_named():
    return fine_padded_positions_that_attend_to_everything()._replace(options=CAUSAL)


def fine_square_mask_as_large_as_the_batch():
    model = net(lambda self, text, mask: attend(self.embed(text), mask))
    return Case(model, (tokens(5, 5), later(5)), CAUSAL)


def fine_first_state_with_as_many_layers_as_examples():
    model = net(
        lambda self, text, state: self.gru(self.embed(text), state)[0],
        gru=nn.GRU(16, 16, 2, batch_first=True),
    )
    return Case(model, (tokens(2), torch.randn(2, 2, 16)), BOTH)


def fine_experts_that_each_take_their_tokens():
    def forward(self, text):
        x = self.embed(text).flatten(0, 1)
        out, choice = torch.zeros_like(x), x[:, :2].argmax(1)
        for number, expert in enumerate(self.experts):
            out[choice == number] = expert(x[choice == number])
        return out.view(*text.shape, 16)

    return Case(
        net(forward, experts=nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])), tokens(), BOTH
    )


def fine_causal_convolution_by_fourier_transform():
    def forward(self, text):
        size = 2 * text.shape[1]
        spectrum = torch.fft.rfft(self.embed(text), size, 1) * torch.fft.rfft(
            self.head.weight[:5], size, 0
        )
        return torch.fft.irfft(spectrum, size, 1)[:, : text.shape[1]]

    return Case(net(forward), tokens(), BOTH)


def fine_strided_causal_convolution():
    model = net(lambda self, text: self.conv(self.embed(text).mT), conv=nn.Conv1d(16, 4, 3, 2))
    return Case(model, tokens(length=12), BOTH)


def fine_noise_in_eval_mode():
    def forward(self, text):
        x = self.embed(text)
        return (
            x
            + 0.01 * torch.randn_like(x.mT).mT
            + torch.rand(x.shape[1], len(x), 1).transpose(0, 1) / 50
        )

    return Case(net(forward), tokens(), BOTH)


def fine_table_whose_columns_have_their_own_ranges():
    model = net(
        lambda self, table: self.embed(table[:, 0]) + self.flag(table[:, 1]),
        flag=nn.Embedding(2, 16),
    )
    return Case(model, torch.tensor([[30, 1], [12, 1], [7, 0]]), {})


def fine_lazy_layer_that_writes_to_its_input():
    return Case(
        nn.Sequential(nn.ReLU(inplace=True), nn.LazyLinear(4), nn.Dropout()), torch.randn(3, 5), {}
    )


LEAKS = {name[5:]: case for name, case in dict(globals()).items() if name.startswith("leak_")}
FINE = {name[5:]: case for name, case in dict(globals()).items() if name.startswith("fine_")}
