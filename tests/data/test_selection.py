from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from mmfruit.data.selection import Candidate, select_candidates


def make_texture(seed, width=32):
    coarse_texture = np.random.default_rng(seed).integers(0, 255, (6, width * 6 // 32, 3), np.uint8)
    return cv2.resize(coarse_texture, (width, 32), interpolation=cv2.INTER_CUBIC)


def make_candidate(name, thumbnail, colors=(), weight=1, frame=None):
    features = np.array(colors, np.float32).reshape(-1, 1)
    return Candidate(Path(name), frame, thumbnail, features, np.full(len(features), weight, np.float32))


def select_names(candidates, count):
    return [candidate.path.as_posix() for candidate in select_candidates(candidates, count)]


def test_selection_has_one_image_of_each_near_duplicate_group():
    candidates = [
        make_candidate(f"{seed}-{index}.jpg", thumbnail, [0, 1])
        for seed in range(5)
        for index, thumbnail in enumerate([make_texture(seed), make_texture(seed)[:, ::-1], make_texture(seed) // 2])
    ]
    assert sorted(name[0] for name in select_names(candidates, 15)) == list("01234")


def test_selection_includes_rare_object_and_small_directory():
    candidates = [make_candidate(f"a/{seed}.jpg", make_texture(seed), [0, 0]) for seed in range(40)]
    candidates.append(make_candidate("a/rare.jpg", make_texture(40), [0, 90]))
    candidates.append(make_candidate("b/0.jpg", make_texture(41), [0, 0]))
    assert {"a/rare.jpg", "b/0.jpg"} <= set(select_names(candidates, 4))


def test_selection_prefers_objects_with_high_weight():
    candidates = [make_candidate(f"{seed}.jpg", make_texture(seed), [seed], 0.01) for seed in range(20)]
    candidates += [make_candidate(f"uncertain-{seed}.jpg", make_texture(seed), [seed]) for seed in range(20, 23)]
    assert all(name.startswith("uncertain") for name in select_names(candidates, 3))


def test_selection_skips_labeled_image_and_its_copy():
    labeled_candidate = replace(make_candidate("labeled.jpg", make_texture(0), [0]), is_labeled=True)
    candidates = [labeled_candidate, make_candidate("copy.jpg", make_texture(0), [0])]
    assert select_names([*candidates, make_candidate("new.jpg", make_texture(1))], 3) == ["new.jpg"]


def test_selection_spreads_over_pan_whose_neighboring_frames_are_duplicates():
    panorama = make_texture(0, width=160)
    candidates = [make_candidate("a.mp4", panorama[:, x : x + 32], frame=x) for x in range(128)]
    frames = sorted(candidate.frame for candidate in select_candidates(candidates, 4))
    assert len(frames) == 4 and np.diff(frames).min() > 10


def test_selection_takes_one_frame_of_still_video():
    noise = np.random.default_rng(0).integers(0, 3, (60, 32, 32, 3), np.uint8)
    thumbnails = make_texture(0).clip(0, 250) + noise
    candidates = [make_candidate("a.mp4", thumbnail, frame=frame) for frame, thumbnail in enumerate(thumbnails)]
    assert len(select_candidates(candidates, 5)) == 1
