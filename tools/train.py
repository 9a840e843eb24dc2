"""Train a detector, with the arguments of MMDetection's tools/train.py."""

from mmfruit.cli.scripts import train_main

if __name__ == "__main__":
    raise SystemExit(train_main())
