"""The models and batches that are measured."""

from __future__ import annotations

from typing import Any

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from torch import Tensor, nn

_VOCABULARY = 32_000


def fairseq_job(arch: str, device_flags: str = "--cpu") -> tuple[Any, Any, Any]:
    """Return the config, task and model of a translation job with fairseq's default sizes."""
    flags = (
        f"--task dummy_mt --dict-size {_VOCABULARY} --arch {arch} --batch-size 16 {device_flags}"
    )
    flags += " --criterion label_smoothed_cross_entropy --optimizer adam --lr 1e-5"
    args = options.parse_args_and_arch(options.get_training_parser(), flags.split())
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(0)
    return cfg, task, task.build_model(cfg.model)


def sample(sentences: int, length: int, words: int = _VOCABULARY) -> dict[str, Any]:
    def tokens() -> Tensor:
        return torch.randint(4, words, (sentences, length))

    lengths = torch.full((sentences,), length)
    net_input = {"src_tokens": tokens(), "src_lengths": lengths, "prev_output_tokens": tokens()}
    return {"net_input": net_input, "target": tokens(), "ntokens": sentences * length}


class LogitsOnly(nn.Module):
    """The wrapper that the other tools need around a fairseq model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *net_input: Tensor) -> Tensor:
        return self.model(*net_input)[0]


def deep(size: int) -> tuple[nn.Module, Tensor]:
    layers = (nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(size))
    return nn.Sequential(*layers), torch.randn(2, 8)


def narrow_attention(size: int) -> tuple[nn.Module, Tensor]:
    """Blocks as a Llama has them, with norms and rotary positions written out op by op."""
    return nn.Sequential(*(_AttentionBlock() for _ in range(size))), torch.randn(2, 8, 32)


class _RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32, False) for _ in range(4))
        self.register_buffer("cos", torch.rand(8, 8))
        self.register_buffer("sin", torch.rand(8, 8))

    def rotate(self, x: Tensor) -> Tensor:
        return x * self.cos + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = [
            layer(x).view(batch, length, 4, 8).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        mixed = nn.functional.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True
        )
        return self.out(mixed.transpose(1, 2).reshape(batch, length, -1))


class _AttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm = _RMSNorm(), _Attention(), _RMSNorm()
        self.gate, self.up, self.down = (nn.Linear(32, 32, False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        normed = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def long_loop(size: int) -> tuple[nn.Module, Tensor]:
    return _Recurrent(), torch.randn(size, 2, 8)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(8, 8)

    def forward(self, steps: Tensor) -> Tensor:
        state, states = None, []
        for step in range(len(steps)):
            state = self.cell(steps[step], state).tanh()
            states.append(state)
        return torch.stack(states)


def many_rows(size: int) -> tuple[nn.Module, Tensor]:
    return _RowWriter(size), torch.ones(1, 8)


def dropped_results(size: int) -> tuple[nn.Module, Tensor]:
    return _Heads(nn.Linear(8, 8) for _ in range(size)), torch.ones(1, 8)


def growing_list(size: int) -> tuple[nn.Module, Tensor]:
    return _History(size), torch.ones(1, 8)


def filled_buffer(size: int) -> tuple[nn.Module, Tensor]:
    return _BufferFiller(size), torch.randn(64, 256)


def optimizer_for_each_weight(size: int) -> tuple[nn.Module, Tensor]:
    """torch's recipe for stepping inside the backward pass."""
    model = nn.Sequential(*(nn.LayerNorm(16) for _ in range(size)))
    optimizers = {weight: torch.optim.SGD([weight], lr=1e-6) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    return model, torch.randn(8, 16)


# Each of these four gives a model, and the batches of one step.


def expanded_mask() -> tuple[nn.Module, list[Tensor]]:
    return _MaskedAttention(16, 16), [torch.randn(8, 1024, 16)]


def sliding_windows() -> tuple[nn.Module, list[Tensor]]:
    return nn.Sequential(_Windows(), _Energy(1, 1)), [torch.randn(8, 100_000)]


def complex_table() -> tuple[nn.Module, list[Tensor]]:
    return _Rotations(), [torch.arange(8)]


def two_passes() -> tuple[nn.Module, list[Tensor]]:
    return nn.Embedding(1_000_000, 64), [torch.arange(8)] * 2


class _MaskedAttention(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        heads = super().forward(x).view(8, 1024, 8, 2).transpose(1, 2)
        mask = torch.full((1024, 1024), -torch.inf).triu(1).expand(8, 8, 1024, 1024)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)


class _Windows(nn.Module):
    def forward(self, signal: Tensor) -> Tensor:
        return signal.unfold(1, 256, 2)


class _Energy(nn.Linear):
    def forward(self, windows: Tensor) -> Tensor:
        return super().forward(windows.norm(dim=-1, keepdim=True))


class _Rotations(nn.Linear):
    def __init__(self) -> None:
        super().__init__(64, 64)
        self.register_buffer("table", torch.ones(1_000_000, 64, dtype=torch.complex64))

    def forward(self, positions: Tensor) -> Tensor:
        return super().forward(self.table[positions].real)


class _BufferFiller(nn.Linear):
    def __init__(self, size: int) -> None:
        super().__init__(256, 256)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        buffer = x.new_zeros(self.size, *x.shape)
        for step in range(self.size):
            buffer[step] = x * 2
        return super().forward(buffer[-1])


class _RowWriter(nn.Linear):
    def __init__(self, size: int) -> None:
        super().__init__(8, 8)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        table = x.repeat(self.size, 1)
        for row in table:
            row.mul_(2)
        return super().forward(table)


class _Heads(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return [head(x) for head in self][0]  # noqa: RUF015 - the others must run too


class _Latest(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, history: list[Tensor]) -> Tensor:
        return self.layers[0](history[-1])


class _History(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell, self.size = _Latest(), size

    def forward(self, x: Tensor) -> Tensor:
        history = [x]
        for _ in range(self.size):
            history.append(self.cell(history))
        return history[-1]
