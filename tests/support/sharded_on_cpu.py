"""Lets fairscale's FSDP train without a GPU: all of it runs, but for CUDA's streams.

As a script, it is fairseq-train with that in place, and prints a hash of this rank's weights.
"""

import contextlib
import hashlib
import os

import torch
import torch.distributed as dist


class _Stream:
    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


def _reduce_scatter(output, inputs, group=None):
    """gloo's own refuses the stacked input that fairscale gives it."""
    whole = torch.stack(list(inputs))
    dist.all_reduce(whole, group=group)
    output.copy_(whole[dist.get_rank(group)])


def pretend():
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp

    stream, set_up = _Stream(), fsdp.FullyShardedDataParallel._setup_streams

    def setup_streams(self):
        if self._is_root and not self._streams:
            self._streams.update(fp32_to_fp16=stream, all_gather=stream, post_backward=stream)
            self._reducer = fsdp.ReduceScatterBucketer(self.bucket_cap_mb)
            for module in self.modules():
                if isinstance(module, fsdp.FullyShardedDataParallel):
                    module._streams, module._reducer = self._streams, self._reducer
        set_up(self)

    fsdp.FullyShardedDataParallel._setup_streams = setup_streams
    fsdp._get_default_cuda_device = lambda module: torch.device("cpu")
    torch.cuda.current_stream = lambda *_: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.synchronize = torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    dist.reduce_scatter = dist._reduce_scatter_base = _reduce_scatter


def main():
    from fairseq.trainer import Trainer
    from fairseq_cli.train import cli_main

    trainers, original = [], Trainer.__init__
    Trainer.__init__ = lambda self, *args: (original(self, *args), trainers.append(self))[0]
    pretend()
    if os.environ["WORLD_SIZE"] == "1":  # fairseq makes no group of one
        dist.init_process_group("gloo")
    cli_main()
    shards = b"".join(each.detach().numpy().tobytes() for each in trainers[0].model.parameters())
    # One write, since the ranks share the pipe and `print` writes its newline separately.
    line = f"weights of rank {os.environ['RANK']}: {hashlib.sha256(shards).hexdigest()}\n"
    os.write(1, line.encode())


if __name__ == "__main__":
    main()
