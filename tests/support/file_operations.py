"""Run as a script, this does seeded random things to files, and prints what comes of each."""

import os
import random
import shutil
from pathlib import Path

ROUNDS = int(os.environ.get("GRAPHLOG_ROUNDS", 20))
NAMES = ["a", "b", "d", "e", "link", "d/a", "d/e", "d/e/a", "e/a", "link/a", "link/b", "d/../a"]


def populate(top):
    for folder in (top / str(each) for each in range(ROUNDS)):
        (folder / "d/e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (folder / name).write_text(name)
        (folder / "link").symlink_to(folder / "d")


def write(mode):
    def operation(path, _):
        with open(path, mode) as file:
            file.write("x")

    return operation


def tree(folder):
    return [
        (x.path, x.is_symlink() or (tree(x.path) if x.is_dir() else Path(x).read_text()))
        for x in sorted(os.scandir(folder), key=lambda x: x.name)
    ]


OPERATIONS = {
    **{mode: write(mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: Path(path).read_text(),
    "touch": lambda path, _: Path(path).touch(),
    "truncate": lambda path, _: os.truncate(path, 1),
    "exists": lambda path, _: (os.path.exists(path), os.path.isdir(path), os.path.islink(path)),
    "resolve": lambda path, _: os.path.realpath(path),
    "list": lambda path, _: sorted(os.listdir(path)),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: Path(path).mkdir(parents=True, exist_ok=True),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "replace": os.replace,
    "copy": shutil.copy2,
    "symlink": lambda path, other: os.symlink(os.path.abspath(other), path),
}


def main():
    for seed in range(ROUNDS):
        os.chdir(str(seed))
        choose = random.Random(seed).choice
        for _ in range(30):
            name, paths = choose(list(OPERATIONS)), (choose(NAMES), choose(NAMES))
            try:
                result = OPERATIONS[name](*paths)
            except OSError:
                result = "failed"
            print(seed, name, paths, result, tree("."))
        os.chdir("..")


if __name__ == "__main__":
    main()
