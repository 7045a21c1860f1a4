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


def sample(sentences: int, length: int) -> dict[str, Any]:
    def tokens() -> Tensor:
        return torch.randint(4, _VOCABULARY, (sentences, length))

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
