# The run of instructions.py. Stop it with Ctrl-C, and go on with `--resume`.
model: instructions:task
data:
  function: instructions:data
  arguments: {rows: 96}
compile:
  optimizer: {class_name: Adam, config: {learning_rate: 5e-3}}
  loss:
    class_name: SparseCategoricalCrossentropy
    config: {from_logits: true, reduction: mean_with_sample_weight}
  weighted_metrics:
    - function: keras_hub.metrics:Perplexity
      arguments: {from_logits: true}
fit:
  epochs: 2
  batch_size: 32
  shuffle: false
  micro_batch_size: auto
  memory_limit: 3.5GB
  positions: 128
  trim_padding: true
output_dir: out/instructions
