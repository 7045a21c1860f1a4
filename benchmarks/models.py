"""The models and batches that are measured."""

from __future__ import annotations

from typing import Any

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from torch import Tensor, nn

_VOCABULARY = 32_000


def fairseq_job(arch: str) -> tuple[Any, Any, Any]:
    """Return the config, task and model of a translation job with fairseq's default sizes."""
    flags = f"--task dummy_mt --dict-size {_VOCABULARY} --arch {arch} --batch-size 16 --cpu"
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
