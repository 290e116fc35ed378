# Fine-tunes LAION's CLAP on shards of audio clips and captions.
#   hvdclip launch -np 8 -- train --config launch/recipes/clap.yaml \
#       --train-data 'clotho/train::audiocaps/train' --val-data clotho/valid
model: hf:laion/clap-htsat-unfused
train-data: clotho/train
val-data: clotho/valid
global-batch-size: 768
batch-size: 48
fixed-micro-batches: true  # The model has batch norm and dropout. 768 / 48 suits up to 16 workers.
epochs: 10
lr: 2e-5
warmup: 0.1
wd: 0
grad-clip-norm: 1
precision: amp_bf16
workers: 6
best-metric: text_to_audio_mAP@10
name: clap
