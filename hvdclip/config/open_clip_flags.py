"""open_clip's training flags that hvdclip does not have, and what to say about each."""

from __future__ import annotations

# The loss is always sharded and exact, and Horovod is found by itself.
_IGNORED = ["--horovod", "--local-loss", "--gather-with-grad"]

_INSTEAD = {
    "--dist-url --dist-backend --no-set-device-rank --ddp-static-graph --loss-dist-impl": (
        "Leave it out, and start the job with `hvdclip launch` or horovodrun."
    ),
    "--dataset-resampled": "Leave it out; --train-num-samples sets the length of an epoch.",
    "--val-num-samples --persistent-workers --siglip-chunk-size --val-retrieval-chunk-size": (
        "Leave it out; hvdclip works this out by itself."
    ),
    "--save-most-recent --delete-previous-checkpoint": "Use --keep-checkpoints.",
    "--opt --opt-kwargs --momentum": "Build the optimiser in --optimizer package.module:function.",
    "--skip-scheduler": "Use --lr-scheduler const --warmup 0.",
    "--use-bn-sync": "Use --fixed-micro-batches, which makes batch norm the same at any size.",
    "--cache-dir": "Set HF_HOME instead.",
    "--wandb-project-name --wandb-notes": "Set WANDB_PROJECT and WANDB_NOTES instead.",
    "--remote-sync --remote-sync-frequency --remote-sync-protocol": (
        "It is unsupported; put --logs on shared storage."
    ),
    "--log-local --debug --log-metric-every-n-steps": "Leave it out; every step is recorded.",
    "--force-quick-gelu": "Use the model's -quickgelu name.",
    "--image-mean --image-std --image-interpolation --image-resize-mode "
    "--force-patch-dropout --force-custom-text --pretrained-image": (
        "Set it in an open_clip_config.json, and pass its folder as --model local-dir:FOLDER."
    ),
}

_UNSUPPORTED = """
    --opt-fallback-list --wd-exclude --text-pooler-own-group
    --lock-text-freeze-layer-norm --use-bnb-linear
    --torchscript --trace --copy-codebase --imagenet-v2 --torchcompile-strategy
    --torchcompile-backend --torchcompile-mode --torchcompile-dynamic --torchcompile-pass-break
    --fsdp --fsdp-no-reshard-after-forward --fsdp-offload-cpu --fsdp-checkpoint --use-naflex
    --force-naflex-vision --length-bucketing --text-attention-mask --fused-caption-loss
    --pretrained-audio --audio-ext --audio-trunc --audio-fusion --image-key --text-key
    --json-text-key --max-image-pixels --val-retrieval-precision --train-loss-ema-samples
"""

ADVICE: dict[str, str | None] = {
    **dict.fromkeys(_IGNORED),
    **{flag: f"It is open_clip's. {x}" for flags, x in _INSTEAD.items() for flag in flags.split()},
    **dict.fromkeys(_UNSUPPORTED.split(), "It is open_clip's, and unsupported here."),
}
