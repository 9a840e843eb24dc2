import pytest

from helpers import make_image_evaluation
from mmfruit.evaluation.diagnosis import RunSummary, diagnose_run

BOX = (0, 0, 32, 32)


def make_history(*losses):
    return [{"loss": loss, "score_threshold": 0.5} for loss in losses]


@pytest.mark.parametrize(
    ("changes", "expected_cause"),
    [
        ({"evaluations": [make_image_evaluation([], [])]}, "val images have no boxes"),
        ({"evaluations": [make_image_evaluation([("unripe", *BOX)], [])]}, "(0 of 'unripe')"),
        ({"input_size": 64}, "3.2 px wide at input_size=64"),
        ({"history": make_history(2, 1, 9)}, "rose from 1 to 9"),
        ({"num_steps": 12}, "only 12 training steps"),
        ({"evaluations": [make_image_evaluation([("ripe", *BOX)], [("unripe", 0.9, *BOX)])]}, "0 in the right class"),
        ({"is_pretrained": False}, "random weights"),
        ({}, "data check"),
    ],
)
def test_diagnose_run_names_planted_cause(changes, expected_cause):
    evaluation = make_image_evaluation([("ripe", *BOX)], [])
    values = {
        "train_records": [evaluation.record] * 50,
        "evaluations": [evaluation],
        "history": make_history(2, 1, 1.1),
        "input_size": 640,
        "num_steps": 1000,
        "is_pretrained": True,
    }
    assert expected_cause in diagnose_run(RunSummary(**values | changes))
