"""Packaging. The settings of the development tools are in pyproject.toml."""

import re
import subprocess
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "llm/__init__.py").read_text("utf-8"))[0]


class BuildWithCommit(build_py):
    """Stamps the package with its commit, so that an installed copy can name it in run.json."""

    def run(self) -> None:
        super().run()
        stamp = Path(self.build_lib, "llm", "COMMIT")
        if not (ROOT / ".git").exists() or not stamp.parent.is_dir():
            return
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            stamp.write_bytes(subprocess.check_output(describe, cwd=ROOT))
        except (OSError, subprocess.CalledProcessError):
            stamp.unlink(missing_ok=True)


setup(
    name="sculler",
    version=VERSION,
    description="Train, quantize and serve language models, fast and never silently wrong.",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["llm", "llm.*", "quantization", "quantization.*"]),
    package_data={
        "llm": [
            "py.typed",
            "config/*/*.json",
            "modeling/ops/cpu/*.cpp",
            "modeling/ops/cpu/*.h",
            "reporting/page.*s",
            "serving/page/*",
            "templates/*.jinja",
            "samples/README.md",
            "samples/*.csv",
            "samples/*.txt",
            "samples/*/*.md",
            "samples/*/*.json",
            "samples/*/*.txt",
            "samples/*/*.xlsx",
        ]
    },
    include_package_data=False,
    install_requires=[
        "torch>=2.11,<3",
        "transformers>=5.17,<6",
        "accelerate>=1.15,<2",
        "peft>=0.20,<1",
        "datasets>=4",
        "numpy>=1.26",
        "openpyxl>=3.1",
        "jsonschema>=4.18",
        "llguidance>=1.9,<2",
        "scikit-learn>=1.4",
        # The packages above already bring these; they are listed because we import them.
        "filelock",
        "huggingface_hub",
        "jinja2",
        "psutil",
        "pyarrow",
        "pyyaml",
        "referencing",
        "safetensors>=0.8",
        "scipy",
        "tokenizers",
        "tqdm",
    ],
    extras_require={
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "bitsandbytes": ["bitsandbytes>=0.50"],
        "aistudio": ["aistudio-sdk>=0.3.9,<0.4"],
        "gguf": ["gguf>=0.19"],
        "plot": ["matplotlib"],
        "serve": ["fastapi>=0.118", "pydantic>=2.7", "uvicorn>=0.30"],
        "auto-gptq": ["auto-gptq"],
        "dev": [
            "aistudio-sdk",
            "bitsandbytes",
            "compressed-tensors",  # an independent reader of our exports
            "fastapi",
            "galore-torch",  # what our GaLore is compared with
            "gguf",
            "hypothesis",
            "import-linter",
            "matplotlib",
            "megatron-core",  # the oracle for indexed files and conversions
            "mypy",
            "openai",  # the client that the server is tested with
            "playwright",  # drives the report's page and the chat page in the system's Chromium
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=77",
            "tensorboard",
            "tiktoken",
            "triton; sys_platform == 'linux'",  # torch's CPU build does not bring it
            "trl",  # for the chat templates that it ships
            "types-PyYAML",
            "uvicorn",
            "wandb",
        ],
    },
    entry_points={"console_scripts": ["sculler = llm.cli:main"]},
    cmdclass={"build_py": BuildWithCommit},
)
