from pathlib import Path

from setuptools import find_packages, setup

# Without a floor, pip falls back to an s3fs from 2020, which pins no fsspec.
S3 = ["s3fs>=2025.2"]
CAPTIONS = ["pycocoevalcap"]
VIDEO = ["av>=14.1"]
RAY = ["ray>=2.40"]
ONNX = ["onnx", "onnxruntime", "onnxscript"]

setup(
    name="hvdclip",
    version="0.1.0",
    description="Elastic contrastive training on Horovod, with the same result at any worker count",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.14",
    packages=find_packages(include=["hvdclip*"]),
    package_data={
        "hvdclip": ["py.typed", "install/patches/*", "report/*.html", "models/presets/*/*.json"]
    },
    install_requires=[
        "torch>=2.6",
        "torchvision",
        "open_clip_torch>=4.3,<5",
        "transformers>=5,<6",
        "timm",
        "sentence-transformers>=5.2",
        "peft>=0.17",
        "sentencepiece",
        "safetensors",
        "numpy",
        "scipy",
        "scikit-learn",
        "pillow",
        "simplejpeg>=1.8",
        "soundfile",
        "soxr",
        "pyarrow",
        "openpyxl",
        "defusedxml",
        "charset-normalizer",
        "huggingface-hub",
        "braceexpand",
        "fsspec[http]",
        "filelock",
        "mpi4py",
        "tensorboard",
        "rich",
        "matplotlib",
        "jinja2",
        "psutil",
        "pyyaml",
        # Horovod is compiled against the installed torch, so it cannot be listed here:
        # `hvdclip install-horovod` builds it, and needs these to build and to run.
        "pip",
        "setuptools",
        "wheel",
        "packaging",
        "cffi",
        "cloudpickle",
    ],
    extras_require={
        "s3": S3,
        "video": VIDEO,
        "captions": CAPTIONS,
        "wandb": ["wandb"],
        "ray": RAY,
        "onnx": ONNX,
        "dev": [
            "wandb",
            *S3,
            *VIDEO,
            *CAPTIONS,
            *RAY,
            *ONNX,
            "moto[s3]",
            "flask",
            "flask-cors",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "hypothesis",
            "pytrec-eval-terrier",
            "ruff",
            "mypy",
            "import-linter>=2.6",
            "types-PyYAML",
            "types-psutil",
        ],
    },
    entry_points={"console_scripts": ["hvdclip = hvdclip.cli.main:run"]},
)
