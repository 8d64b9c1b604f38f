# Fine-tune distilgpt2 on lines of text at batch 32, with 8 rows in memory at a time.
# docs/recipes.md says what to install, and how to put in a folder of your own texts.
model:
  function: keras_hub.models:CausalLM.from_preset
  arguments:
    preset: &preset hf://distilbert/distilgpt2
    preprocessor:  # without it, rows are padded to 1,024 tokens
      function: keras_hub.models:CausalLMPreprocessor.from_preset
      arguments: {preset: *preset, sequence_length: 24}
data:
  function: text:sentences  # from the standard library's docstrings
  arguments: {rows: 512}
compile:
  optimizer: {class_name: AdamW, config: {learning_rate: 5e-5}}
  loss:
    class_name: SparseCategoricalCrossentropy
    config: {from_logits: true, reduction: mean_with_sample_weight}
fit:
  batch_size: 32
  micro_batch_size: 8
  checkpoint_every: 10
  validation_split: 0.125
output_dir: out/distilgpt2
