# scikit-learn's digits at batch 128, with only 16 rows in memory at a time.
model: digits:model
data: digits:data
compile:
  optimizer:
    class_name: AdamAccumulated
    config: {learning_rate: 5e-3}
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
fit: {epochs: 15, batch_size: 16, effective_batch_size: 128, shuffle: false}
output_dir: out
