# Evaluates probes, zero-shot classification and retrieval in one job. Put in your own paths.
#   hvdclip launch -np 8 -- eval --model logs/vit-b-32 --suite launch/recipes/probe-suite.yaml \
#       --output suite.json
tasks:
  - {name: pets, task: probe, train-data: pets/train, test-data: pets/test}
  - name: pets-16-shot
    task: probe
    train-data: pets/train
    test-data: pets/test
    shots: 16
    seeds: [0, 1, 2]
  - {name: pets-mlp, task: probe, train-data: pets/train, test-data: pets/test, head: mlp}
  - {name: pets-zero-shot, task: zeroshot, data: pets/test}
  - {name: captions, task: retrieval, data: val.csv}
