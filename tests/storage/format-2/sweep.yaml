program: train.py
metric: {name: loss, goal: minimize}
parameters:
  x: {min: 0.0, max: 1.0}
