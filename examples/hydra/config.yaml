epochs: 9
model:
  width: 32
optimizer:
  lr: 0.01
