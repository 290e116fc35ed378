# ViT-B-32 from scratch, with the CLIP paper's batch, schedule and optimiser.
#   hvdclip launch --hostfile hosts.txt -- train --config launch/recipes/vit-b-32.yaml \
#       --train-data 'shards/{00000..41455}.tar' --zeroshot-data imagenet/val
model: ViT-B-32
train-data: 'shards/{00000..41455}.tar'
global-batch-size: 32768
batch-size: 512  # The micro-batch size affects only memory and speed. Use the most that fits.
epochs: 32
lr: 5e-4
warmup: 2000
wd: 0.2
precision: amp_bf16
workers: 8
save-every-minutes: 30
name: vit-b-32
