program: train.py
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}", "hydra.run.dir=${trial_dir}/hydra"]
metric: {name: val_loss, goal: minimize, pattern: 'val_loss (\S+)'}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
  model.width: {values: [16, 32, 64]}
