# Fine-tunes a pretrained CLIP on your own pairs, and keeps the best checkpoint.
#   hvdclip launch -np 4 -- train --config launch/recipes/fine-tune.yaml \
#       --train-data train.csv --val-data val.csv
model: ViT-B-32
pretrained: laion2b_s34b_b79k
train-data: train.csv
val-data: val.csv
global-batch-size: 1024
batch-size: 128
epochs: 10
warmup: 0.1
mask-duplicates: true
grad-clip-norm: 1
precision: amp_bf16
best-metric: image_to_text_R@1
name: fine-tune
