#!/bin/sh
# Repeats the winner. Run it in the project's folder.
here=$(cd "$(dirname "$0")" && pwd)
export WANDB_SWEEP_PARAM_PATH="$here/config.yaml"
exec python train.py --x=0.25479272829096233
