import pytest
import torch
import torch.nn.functional as F

from mmfruit.models.layers.edge_refiner import EdgeRefiner

BBOXES = torch.tensor([[12.0, 20, 28, 36], [4, 4, 20, 29]])


def make_coordinate_refiner():
    """Each edge moves by the feature at the box's center."""
    refiner = EdgeRefiner(1, 1, stride=8)
    with torch.no_grad():
        for hidden, output in zip(refiner.hidden, refiner.output, strict=True):
            hidden.weight.zero_()[0, -1] = 1
            hidden.bias.zero_()
            output.weight[0, 0] = 1
    return refiner


def test_new_refiner_keeps_boxes():
    assert torch.equal(EdgeRefiner(4, 2, 8)(torch.rand(2, 2, 5, 6), BBOXES, torch.tensor([1, 0])), BBOXES)


def test_refiner_samples_own_image_at_box_center():
    # A cell's value is its row, plus 10 times its column, plus 100 in the second image.
    feat = torch.arange(5.0)[:, None] + 10 * torch.arange(6.0) + torch.tensor([0, 100]).view(2, 1, 1, 1)
    refined = make_coordinate_refiner()(feat, BBOXES[:1], torch.tensor([1]))
    # The center (20, 28) is that of row 3 and column 2, and offsets are scaled by the square root of 16.
    assert (refined - BBOXES[:1]).tolist() == [pytest.approx([4 * 123] * 4)]


def test_refiner_interpolates_as_grid_sample():
    generator = torch.Generator().manual_seed(0)
    feat = torch.rand(1, 3, 5, 6, generator=generator)
    # Some points lie outside the 48x40 image.
    points = torch.rand(7, 4, 5, 2, generator=generator) * 70 - 10
    grid = 2 * points / torch.tensor([48, 40]) - 1
    expected = F.grid_sample(feat, grid.flatten(1, 2)[None], padding_mode="border", align_corners=False)
    samples = EdgeRefiner(4, 3, 8)._sample_features(feat, points, torch.zeros(7, dtype=torch.long))
    torch.testing.assert_close(samples, expected[0].permute(1, 2, 0).reshape(7, 4, 15))


def test_refiner_never_samples_adjacent_image():
    feat = torch.tensor([1.0, 0, 1]).view(3, 1, 1, 1).expand(3, 1, 4, 4)
    outside_bboxes = torch.tensor([[0.0, -90, 16, -10], [0, 40, 16, 90]])
    refined = make_coordinate_refiner()(feat, outside_bboxes, torch.tensor([1, 1]))
    torch.testing.assert_close(refined, outside_bboxes, atol=1e-4, rtol=0)


def test_refiner_accepts_no_boxes():
    refined = EdgeRefiner(4, 2, 8)(torch.rand(2, 2, 5, 6), BBOXES[:0], torch.zeros(0, dtype=torch.long))
    assert refined.shape == (0, 4)
