"""Fashion-MNIST's features, as `hvdclip embed` writes them, for the benchmarks of evaluation."""

from pathlib import Path

import numpy as np
import torch
from fashion_mnist import write_shards

from hvdclip.cli.main import main


def embed(model, folder, split, features):
    """Each of the arrays by name. The data is written to FOLDER/data unless it is there."""
    data, output = Path(folder, "data"), Path(folder, f"{split}-{features}")
    write_shards(data)
    flags = ["--model", model, "--data", data, "--split", split, "--output", output]
    main(["embed", *map(str, flags), "--features", features, "--batch-size", "256"])
    return {path.stem: torch.from_numpy(np.load(path)) for path in output.glob("*.npy")}
