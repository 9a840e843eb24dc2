"""Test a detector, with the arguments of MMDetection's tools/test.py."""

from mmfruit.cli.scripts import test_main

if __name__ == "__main__":
    raise SystemExit(test_main())
