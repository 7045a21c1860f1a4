from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    """Adds a `.pth` file, by which `run` and `check` reach a Python whose PYTHONPATH was replaced.

    In any other Python, it only looks up one environment variable.
    """

    def run(self) -> None:
        super().run()
        is_editable = getattr(self, "editable_mode", False)  # then `build_lib` is thrown away
        top = self.get_finalized_command("install").install_lib if is_editable else self.build_lib
        self.copy_file("fairseq_graphlog/_launch/startup/fairseq_graphlog.pth", top)


setup(
    name="fairseq_graphlog",
    version="0.4.0",
    description="See a fairseq or any PyTorch model's graph, and what is wrong with it",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.8",
    # hydra_plugins is a namespace that other packages share, so it has no __init__.py.
    packages=[*find_packages(include=["fairseq_graphlog*"]), "hydra_plugins"],
    package_data={"fairseq_graphlog": ["py.typed", "_reports/page/*.*", "_launch/startup/*.pth"]},
    cmdclass={"build_py": BuildWithPth},
    install_requires=["torch>=1.13", "tensorboardX>=2.6.1"],
    extras_require={
        # Official fairseq does not import on Python 3.11. An installer that refuses the metadata
        # of omegaconf 2.0 must stop there: it would go back to fairseq 0.10.2, which does not
        # import beside today's numpy. A 0.10.2 that is already installed stays.
        'fairseq:python_version<"3.11"': ["omegaconf>=2.0.5,<2.1", "fairseq>=0.10.2"],
        "lightning": ["lightning>=2.0"],
        "transformers": ["transformers[torch]>=4.40"],
        "wandb": ["wandb>=0.16"],
    },
    entry_points={"console_scripts": ["fairseq-graphlog = fairseq_graphlog._cli:main"]},
    classifiers=[
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(8, 14)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
