format_version: 1
tasks:
  - {task: zeroshot, data: pictures, name: colours}
  - {task: probe, train-data: pictures, test-data: pictures, shots: 2, seeds: [0, 1]}
