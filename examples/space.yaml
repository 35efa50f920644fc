# Run: sweep digits --model cnn --space examples/space.yaml
method: bayes
metric:
  name: val_loss
run_cap: 12
early_terminate:
  type: hyperband
  min_iter: 2
parameters:
  optimizer:
    values: [adamw, sgd]
  lr:
    distribution: log_uniform_values
    min: 1e-3
    max: 1e-1
  momentum:
    min: 0.8
    max: 0.95
    when: {optimizer: sgd}
  batch_size:
    distribution: q_log_uniform_values
    min: 16
    max: 128
    q: 16
