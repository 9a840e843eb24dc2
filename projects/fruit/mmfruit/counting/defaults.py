"""Defaults that both the command line and the Python API use."""

# The number of frames that must show a defect for it to overrule the vote.
DEFECT_FRAMES = 3
# Seconds for which a live source that is down is retried.
RECONNECT_TIMEOUT = 60
