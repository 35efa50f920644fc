wandb_version: 1
x:
  value: 0.25479272829096233
