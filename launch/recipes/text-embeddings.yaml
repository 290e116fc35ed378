# Fine-tunes a text encoder for search, on queries with positives and any hard negatives.
#   hvdclip launch -np 4 -- train --config launch/recipes/text-embeddings.yaml \
#       --train-data train.jsonl --val-data val.jsonl
model: hf:sentence-transformers/all-MiniLM-L6-v2
train-data: train.jsonl
val-data: val.jsonl
mask-duplicates: true
global-batch-size: 512
batch-size: 32
fixed-micro-batches: true  # Dropout is then the same for any number of workers.
epochs: 1
warmup: 0.1
grad-clip-norm: 1
best-metric: nDCG@10
name: text-embeddings
