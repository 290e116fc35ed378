# Fine-tunes Google's SigLIP on your own pairs, with its sigmoid loss.
#   hvdclip launch -np 4 -- train --config launch/recipes/siglip.yaml \
#       --train-data train.csv --val-data val.csv
model: hf:google/siglip-base-patch16-224
train-data: train.csv
val-data: val.csv
global-batch-size: 1024
batch-size: 64
epochs: 5
beta2: 0.95
warmup: 0.1
wd: 0  # Weight decay would shrink the pretrained weights.
grad-clip-norm: 1
precision: amp_bf16
best-metric: image_to_text_R@1
name: siglip
