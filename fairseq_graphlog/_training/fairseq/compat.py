"""What differs between the versions of fairseq, from 0.10.2 on.

Snapshots all call themselves 1.0.0a0 and forks keep their origin's number, so this tests for
features, not versions. It can be imported with any fairseq, even one that is too old.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import sys
from dataclasses import Field
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping, Sequence

from ..._data.messages import InputError
from ..._log import logger
from ..._patching import intercepted, wrap

# What the hooks wrap or call outside their guards. fairseq 0.9 has neither of the first two.
_REQUIRED = (
    "trainer:NanDetector",
    "distributed_utils:call_main",
    "distributed_utils:is_master",
    "trainer:Trainer.train_step",
    "trainer:Trainer.get_model",
    "trainer:Trainer.get_num_updates",
    "trainer:Trainer._log_oom",
    "tasks:FairseqTask.train_step",
)
_TOO_OLD = "and fairseq_graphlog needs fairseq 0.10.2 or later"
# The learning rate at which training stops was called min_lr until December 2020.
NO_MINIMUM_LR = {"optimization.min_lr": -1.0, "optimization.stop_min_lr": -1.0}


def import_fairseq(command: str, module: str = "fairseq") -> ModuleType:
    """Import fairseq for one of our commands, or raise InputError."""
    try:
        return importlib.import_module(module)
    except (ImportError, ValueError) as error:  # official fairseq on Python 3.11 or later
        raise InputError(
            f"{command} needs fairseq, which could not be imported: {error}"
        ) from error


def warn_of_other_fairseq(command: str) -> None:
    """Warn if the working folder is a fork's checkout, and our command does not import that."""
    own, used = Path("fairseq/__init__.py"), importlib.util.find_spec("fairseq")
    if own.is_file() and used and used.origin and not own.samefile(used.origin):
        logger.warning(
            "%s uses the fairseq in %s, and not the one in this folder. For that, start it as "
            "`python -m fairseq_graphlog %s`",
            command,
            os.path.dirname(used.origin),
            command,
        )


def require_support() -> None:
    """Raise InputError if this fairseq lacks something that we hook."""
    for each in _REQUIRED:
        if find(each) is None:
            raise InputError(f"there is no fairseq.{each.replace(':', '.')}, {_TOO_OLD}")


def find(path: str) -> Any:
    """Return `module:name` of the package fairseq, or None if this version does not have it."""
    module, _, names = path.partition(":")
    try:
        found = importlib.import_module(f"fairseq.{module}")
        return functools.reduce(getattr, names.split("."), found)
    except (ImportError, AttributeError):
        return None


def imported_fairseq() -> str:
    """Name the fairseq that this process has imported, or return ""."""
    module: Any = sys.modules.get("fairseq")
    if not getattr(module, "__file__", None):
        return ""
    version = getattr(module, "__version__", "without a version")
    return f"fairseq {version} from {Path(module.__file__).absolute().parent}"


def is_imported_by_alias() -> bool:
    """Tell if fairseq imported us through a temporary symlink, as it did in October 2020."""
    return __name__.startswith("fairseq_user_dir_")


def import_by_own_name() -> None:
    package = Path(__file__).resolve().parents[2]
    sys.path.append(str(package.parent))  # spawned ranks need it too
    importlib.import_module(package.name)


def has_config_groups() -> bool:
    return find("dataclass.configs:CommonConfig") is not None


def config_of(owner: Any) -> Any:
    """Return the settings of a trainer or a task."""
    return owner.cfg if hasattr(owner, "cfg") else owner.args


def whole_config(common: Any) -> Any:
    """Return the settings that a `common` group is a part of."""
    return common._get_root() if hasattr(type(common), "_get_root") else common


def group(cfg: Any, name: str) -> Any:
    """Return a group of settings, such as `common`. In 0.10, one Namespace holds them all."""
    return cfg if isinstance(cfg, argparse.Namespace) else getattr(cfg, name, None)


def setting(cfg: Any, path: str) -> Any:
    """Return `group.name`, or None if this version or this command has no such setting."""
    group_name, _, name = path.partition(".")
    return getattr(group(cfg, group_name), name, None)


def names_in(settings: Any) -> list[str]:
    return list(vars(settings) if isinstance(settings, argparse.Namespace) else settings)


def change(cfg: Any, values: Mapping[str, Any]) -> None:
    """Set each `group.name` that this version has."""
    for path, value in values.items():
        group_name, _, name = path.partition(".")
        if (settings := group(cfg, group_name)) is not None and name in names_in(settings):
            setattr(settings, name, value)


def overwrite(cfg: Any, name: str, value: Any) -> None:
    """Change the setting of this name in each group that has it."""
    if isinstance(cfg, argparse.Namespace):
        setattr(cfg, name, value)
    else:
        find("dataclass.utils:overwrite_args_by_name")(cfg, {name: value})


def saved_config(state: Mapping[str, Any]) -> Any:
    """Return the settings of a checkpoint that fairseq has read."""
    return state.get("args") if state.get("cfg") is None else state["cfg"]


def load_model(path: str, state: Mapping[str, Any], cfg: Any) -> tuple[Any, Any, Any]:
    """Return the model, settings and task of a checkpoint that has been read, built with `cfg`."""
    from fairseq import checkpoint_utils

    is_flat = isinstance(cfg, argparse.Namespace)
    task = _task_with_labels(cfg) if is_flat else None
    unread = [{**state, "cfg": cfg, "args": cfg if is_flat else None}]  # fairseq prefers `args`

    # Before 2021 the state can't be passed in. A model may read other files as it is built.
    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        return unread.pop() if unread else original(*args, **kwargs)

    with intercepted(checkpoint_utils, "load_checkpoint_to_cpu", read):
        (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([path], task=task)
    return model, cfg, task


def unfuse(*models: Any) -> None:
    """Switch off the fused layer of a loaded encoder: it hides its parts, and raises on torch 2."""
    for module in (each for model in models for each in model.modules()):
        if hasattr(module, "can_use_fastpath"):
            module.can_use_fastpath = False


def _task_with_labels(args: argparse.Namespace) -> Any:
    """Set up the task. In 0.10, wav2vec's would load its label dictionary only with the data."""
    from fairseq import data, tasks

    task = tasks.setup_task(args)
    if getattr(args, "labels", None) and vars(task).get("_target_dictionary", True) is None:
        task._target_dictionary = data.Dictionary.load(f"{args.data}/dict.{args.labels}.txt")
    return task


def entry_point(is_hydra: bool) -> Any:
    """Return the function of fairseq-train or fairseq-hydra-train, which ends in `call_main`."""
    train = importlib.import_module("fairseq_cli.train")
    if hasattr(train, "distributed_main"):
        raise InputError(f"this fairseq-train starts its ranks by itself, {_TOO_OLD}")
    if not is_hydra:
        return train.cli_main
    if importlib.util.find_spec("fairseq_cli.hydra_train") is None:
        raise InputError("these are arguments for fairseq-hydra-train, which this fairseq lacks")
    return importlib.import_module("fairseq_cli.hydra_train").cli_main


def prepared_batch(result: Any) -> Any:
    """Unpack the result of `Trainer._prepare_sample`, since 2021 a pair (batch, is_dummy)."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], bool)
    return result[0] if is_pair else result


def add_common_options(fields: Sequence[Field[Any]]) -> None:
    """Give fairseq's commands these options. A `bool` is a switch, and any other takes text."""
    if has_config_groups():
        _add_to_common_config(fields)
    else:
        _add_to_parsers(fields)


def allow_repeats(flag: str) -> None:
    """Have an option join its values with commas. fairseq's own keep only the last."""
    from fairseq import options

    def add_dataset_args(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
        group = original(parser, *args, **kwargs)
        if action := parser._option_string_actions.get(flag):
            action.__class__ = _Joining
        return group

    wrap(options, "add_dataset_args", add_dataset_args)


class _Joining(argparse.Action):
    """Appends a value to the earlier ones."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: Any = None) -> None:
        setattr(
            namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest), value]))
        )


def _add_to_parsers(fields: Sequence[Field[Any]]) -> None:
    # It is too late to wrap `get_parser`, which is what imports a --user-dir. Each command that
    # runs a model calls `add_dataset_args` right after it.
    from fairseq import options

    def add_dataset_args(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
        for field in fields:
            flag = "--" + field.name.replace("_", "-")
            action = "store_true" if field.type is bool else "store"
            with contextlib.suppress(argparse.ArgumentError):  # this parser has it already
                parser.add_argument(flag, action=action, help=field.metadata["help"])
        return original(parser, *args, **kwargs)

    wrap(options, "add_dataset_args", add_dataset_args)


def _add_to_common_config(fields: Sequence[Field[Any]]) -> None:
    from fairseq.dataclass.configs import CommonConfig, FairseqConfig
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    for field in fields:
        CommonConfig.__dataclass_fields__[field.name] = field
        CommonConfig.__annotations__[field.name] = field.type
        setattr(CommonConfig, field.name, field.default)
    # Hydra took its copies of these configs before they had the fields.
    store = ConfigStore.instance()
    for entry in list(store.repo.values()):
        if not isinstance(entry, dict):
            kind = OmegaConf.get_type(entry.node)
            if kind in (FairseqConfig, CommonConfig):
                store.store(entry.name, kind, package=entry.package, provider=entry.provider)
