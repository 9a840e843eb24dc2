import numpy as np
import pytest

from mmfruit.models import SSDPriorGenerator, YOLOPriorGenerator
from mmfruit.models.task_modules.prior_generators import compute_ssd_shapes


def test_ssd_shapes_match_ssd300_sizes():
    sizes = [level_shapes[0][0] * 300 for level_shapes in compute_ssd_shapes([[2]] * 6)]
    assert sizes == pytest.approx([30, 60, 112.5, 165, 217.5, 270])


@pytest.mark.parametrize("input_size", [128, 300, 512])
def test_ssd_priors_are_centered_at_any_input_size(input_size):
    generator = SSDPriorGenerator(input_size, strides=[16, 32, None], ratios=[[2]] * 3)
    fine_priors, _, coarse_priors = generator.grid_priors([(4, 4), (2, 2), (1, 1)], device="cpu")
    assert fine_priors[4].view(2, 2).mean(0).tolist() == pytest.approx([24, 8], abs=1e-3)
    assert coarse_priors[0].view(2, 2).mean(0).tolist() == pytest.approx([input_size / 2] * 2)


def test_ssd_priors_fit_small_boxes_and_keep_their_count():
    generator = SSDPriorGenerator(300, strides=[16, 32, 64, None], ratios=[[2, 3]] * 4)
    fitted_shapes = generator.fit_shapes(np.array([[0.03, 0.05]]))
    assert [len(level_shapes) for level_shapes in fitted_shapes] == [6] * 4
    assert np.median(fitted_shapes[0], 0) == pytest.approx([0.03, 0.05], rel=0.2)
    assert fitted_shapes[1:] == generator.shapes[1:]


@pytest.mark.parametrize("strides", [[8, 16, 32], [32, 16, 8]])
def test_yolo_priors_fit_boxes_with_smallest_on_finest_level(strides):
    generator = YOLOPriorGenerator(640, strides, base_sizes=[[(9, 9)] * 3] * 3)
    box_shapes = np.geomspace(0.02, 0.4, 200)[:, None] * [1, 2]
    fitted_shapes = np.array(generator.fit_shapes(box_shapes))
    areas_by_stride = fitted_shapes[np.argsort(strides)].reshape(9, 2).prod(1)
    assert (np.diff(areas_by_stride) > 0).all()
    assert fitted_shapes[..., 1] / fitted_shapes[..., 0] == pytest.approx(2, rel=0.1)
