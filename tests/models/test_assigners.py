import pytest
import torch

from mmfruit.models.task_modules.dynamic_assigner import match_by_cost, select_candidate_priors
from mmfruit.models.task_modules.yolov5_assigner import match_neighbor_cells

STRIDES = torch.tensor([8.0, 16])
GRID_SIZES = torch.tensor([[8, 6], [4, 3]])


@pytest.mark.parametrize(
    ("gt_bbox", "expected_indices"),
    [
        pytest.param([17, 7, 19, 9], [1, 2, 9, 10, 49], id="between cell centers"),
        pytest.param([0, 0, 16, 16], [0, 1, 8, 9, 48], id="in a corner"),
        pytest.param([57, 41, 64, 48], [47, 59], id="at the far edge"),
    ],
)
def test_candidate_priors_lie_inside_or_next_to_box(gt_bbox, expected_indices):
    prior_indices, valid_mask = select_candidate_priors(torch.tensor([gt_bbox], dtype=torch.float), STRIDES, GRID_SIZES)
    assert sorted(prior_indices[valid_mask].tolist()) == expected_indices


def test_match_by_cost_gives_contested_prior_to_lowest_cost_box():
    contested_index = 9
    gt_bboxes = torch.tensor([[0.0, 0, 16, 16], [0, 0, 18, 16]])
    gt_labels = torch.tensor([0, 1])
    prior_indices, valid_mask = select_candidate_priors(gt_bboxes, STRIDES, GRID_SIZES)
    is_contested = prior_indices == contested_index
    pred_bboxes = torch.where(is_contested[..., None], gt_bboxes[1], torch.tensor([0.0, 0, 1, 1]))
    pred_logits = torch.zeros(*prior_indices.shape, 2)

    gt_indices, candidate_indices, ious = match_by_cost(
        gt_bboxes, gt_labels, pred_bboxes, pred_logits, prior_indices, valid_mask
    )

    matched_priors = prior_indices[gt_indices, candidate_indices]
    assert gt_indices[matched_priors == contested_index].tolist() == [1]
    assert ious[matched_priors == contested_index].tolist() == [1]
    assert len(matched_priors.unique()) == len(matched_priors)


def match_on_single_level(gt_bbox):
    """Return each match's column, row and anchor on a 4x3 grid of stride 8, with anchors of 10 and 100 pixels."""
    gt_bboxes = torch.tensor([gt_bbox], dtype=torch.float32)
    anchor_sizes = torch.tensor([[(10, 10), (100, 100)]])
    matches = match_neighbor_cells(gt_bboxes, anchor_sizes, torch.tensor([8.0]), torch.tensor([[4, 3]]), 4)
    return sorted((index // 2 % 4, index // 8, index % 2) for index in matches.prior_indices.tolist())


def test_match_neighbor_cells_selects_three_cells_and_similar_anchors():
    assert match_on_single_level([5, 9, 15, 19]) == [(0, 1, 0), (1, 1, 0), (1, 2, 0)]
    assert match_on_single_level([0, 0, 6, 6]) == [(0, 0, 0)]
    assert {anchor_index for *_, anchor_index in match_on_single_level([-5, -1, 25, 29])} == {0, 1}


def test_match_neighbor_cells_falls_back_to_nearest_anchor():
    assert match_on_single_level([2, 2, 3, 3]) == [(0, 0, 0)]
