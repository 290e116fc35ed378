# Compares three backbones at 1, 4 and 16 shots. Put in your own labelled data, with a train and a
# test split. benchmarks/probe_study.py writes Fashion-MNIST in this form.
#   hvdclip launch -np 2 -- probe --config launch/recipes/probe-study.yaml
#   hvdclip report study.json
model:
  - timm:resnet18.a1_in1k
  - timm:mobilenetv3_small_100.lamb_in1k
  - timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k
train-data: fashion-mnist
test-data: fashion-mnist
shots: [1, 4, 16]
seeds: [0, 1, 2]
output: study.json
csv: study.csv
