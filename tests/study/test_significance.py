import runpy
from dataclasses import replace
from pathlib import Path
from time import process_time

import numpy as np
import pytest

from mmfruit.evaluation.metrics import compute_metrics
from mmfruit.study import results as study_results
from mmfruit.study.bootstrap import bootstrap_metric, sample_group_counts
from mmfruit.study.config import Claim, Row, Study
from mmfruit.study.convergence import compute_doubling_gain, is_converged
from mmfruit.study.significance import RowComparator, decide_verdict, evaluate_claims
from simulated_runs import make_history, make_run_result, simulate_evaluations, simulate_test_results


def test_bootstrap_sample_equals_metrics_of_repeated_images():
    evaluations = simulate_evaluations(np.random.default_rng(0), 24)
    test_results = study_results.TestResults.from_evaluations(evaluations, 0.4)
    group_counts = np.vstack([np.ones(12, np.float32), sample_group_counts(12, 3)])
    for sample_index, counts in enumerate(group_counts.astype(int)):
        repeated = [evaluation for evaluation in evaluations for _ in range(counts[evaluation.record.group])]
        metrics = compute_metrics(repeated, 0.4)
        expected = {key: metrics[key] for key in ("ap50", "ap", "precision", "recall", "f1", "accuracy")}
        expected |= {f"{key}.ripe": metrics["classes"]["ripe"][key] for key in ("ap50", "ap", "f1")}
        expected["recall_medium"] = metrics["recall_by_kind"]["medium"]["recall"]
        actual = {key: bootstrap_metric(test_results, key, group_counts)[sample_index] for key in expected}
        assert actual == pytest.approx(expected, abs=1e-6)
        if sample_index == 0:
            assert {key: test_results.figures[key] for key in expected} == pytest.approx(expected)


def simulate_comparisons(rng, seed_std, image_std):
    """Return the differences and margins of 300 comparisons of two equal models, on new images with three seeds."""
    comparisons = []
    for _ in range(300):
        common_offsets = rng.normal(0, 0.5, 20)
        # Each model adds its own offset per group of two near-duplicates.
        model_offsets = [(common_offsets + rng.normal(0, image_std, 20)).repeat(2) for _ in range(2)]
        rows = [
            [simulate_test_results(rng, rng.normal(1, seed_std), offsets) for _ in range(3)]
            for offsets in model_offsets
        ]
        comparisons.append(RowComparator().compare_rows(*rows, "ap50"))
    return np.array(comparisons).T


def simulate_fold_comparisons(rng, seed_std, image_std, num_folds):
    """Like `simulate_comparisons`, with the test images divided among folds."""
    comparisons = []
    for _ in range(300):
        rows = [[], []]
        for common_offsets in rng.normal(0, 0.5, (num_folds, 45 // num_folds)):
            for runs in rows:
                offsets = (common_offsets + rng.normal(0, image_std, len(common_offsets))).repeat(2)
                runs.append(simulate_test_results(rng, rng.normal(1, seed_std), offsets))
        comparisons.append(RowComparator().compare_folds(*rows, "ap50"))
    return np.array(comparisons).T


@pytest.mark.slow
@pytest.mark.parametrize(("num_folds", "min_power"), [(None, 0.9), (3, 0.6), (5, 0.9)])
@pytest.mark.parametrize(("seed_std", "image_std"), [(0.15, 0.3), (0.3, 0), (0, 0.5)])
def test_verdict_has_low_false_positive_rate_and_high_power(seed_std, image_std, num_folds, min_power):
    """Three folds leave two degrees of freedom, at which Student's test has a power of 0.76."""
    rng = np.random.default_rng(0)
    if num_folds:
        differences, margins = simulate_fold_comparisons(rng, seed_std, image_std, num_folds)
    else:
        differences, margins = simulate_comparisons(rng, seed_std, image_std)
    verdicts = map(decide_verdict, differences, margins, strict=True)
    false_positive_rate = np.mean([verdict != "unclear" for verdict in verdicts])
    gains = differences + 5 * differences.std()
    power = np.mean([verdict == "supported" for verdict in map(decide_verdict, gains, margins, strict=True)])
    print(f"false positive rate {false_positive_rate:.3f}, power {power:.3f}")
    assert false_positive_rate <= 0.07
    assert power >= min_power


def evaluate_simulated_claim(
    metric="ap50", num_seeds=3, separations=(2, 0.3), paper="", has_folds=False, **baseline_fields
):
    rng = np.random.default_rng(0)
    results = {}
    for name, separation, fields in zip("ab", separations, ({}, baseline_fields), strict=True):
        runs = [simulate_test_results(rng, separation, np.zeros(40)) for _ in range(num_seeds)]
        for seed, run in enumerate(runs):
            run.figures.update(parameters=separation * 1e6, fps=100 * separation + seed)
        results[name] = {seed: make_run_result(name, seed, run, **fields) for seed, run in enumerate(runs)}
    rows = {name: Row(name, Path(), {}, None) for name in "ab"}
    study = Study("s", rows, [Claim("a", "b", metric, paper)], num_seeds, 1, {}, None, has_folds=has_folds)
    return evaluate_claims(study, results)[0]


@pytest.mark.parametrize(
    ("settings", "expected_verdict", "expected_note"),
    [
        ({}, "supported", ""),
        ({"separations": (0.3, 2)}, "contradicted", ""),
        ({"separations": (1, 1)}, "unclear", ""),
        ({"num_seeds": 1}, "unclear", "training variance is not measured"),
        ({"num_seeds": 0}, "no verdict", "no finished seed"),
        ({"starts_from": "random"}, "no verdict", "different weights"),
        ({"half_budget_history": make_history([0.48])}, "no verdict", "not converged: b"),
        ({"half_budget_history": None}, "no verdict", "convergence is not tested"),
        ({"half_budget_history": None, "num_seeds": 1}, "no verdict", "convergence is not tested"),
        ({"half_budget_history": None, "metric": "fps"}, "supported", ""),
        ({"has_folds": True}, "supported", ""),
        ({"has_folds": True, "separations": (1, 1)}, "unclear", ""),
        ({"has_folds": True, "num_seeds": 1}, "unclear", "one fold"),
        ({"has_folds": True, "metric": "ap50.cherry"}, "no verdict", "no such metric"),
        ({"metric": "fps", "export_backend": None}, "no verdict", "not timed from an export"),
        ({"metric": "ap50.cherry"}, "no verdict", "no such metric"),
        ({"metric": "parameters", "num_seeds": 1}, "contradicted", "exact"),
        ({"metric": "fps"}, "supported", ""),
        ({"metric": "fps", "machine": "another"}, "no verdict", "different machines"),
    ],
)
def test_evaluate_claims_gives_verdict_and_note(settings, expected_verdict, expected_note):
    claim_result = evaluate_simulated_claim(**settings)
    assert claim_result.verdict == expected_verdict
    assert expected_note in claim_result.note
    assert bool(claim_result.note) == bool(expected_note)


def test_claim_says_whether_interval_contains_paper_gain():
    _, _, _, difference, margin, _ = evaluate_simulated_claim()
    inside_gain = f"{100 * (difference - 0.9 * margin):+.2f}"
    outside_gain = f"{100 * (difference + 1.1 * margin):.2f}%"
    assert evaluate_simulated_claim(paper=inside_gain).contains_paper_difference is True
    assert evaluate_simulated_claim(paper=outside_gain).contains_paper_difference is False
    for settings in ({"paper": "about +2"}, {"num_seeds": 1}, {"starts_from": "random"}, {"metric": "fps"}):
        assert evaluate_simulated_claim(**{"paper": inside_gain} | settings).contains_paper_difference is None


@pytest.mark.parametrize(
    ("score_pairs", "expected_gain", "expected_converged"),
    [
        ([(0.5, 0.495)], 0.005, True),
        ([(0.5, 0.48)], 0.02, False),
        ([(0.5, 0.48), (0.5, 0.51)], 0.005, True),
        ([(0.5, 0.55)], -0.05, True),
        ([(0.0, 0.0)], 0, False),
    ],
)
def test_convergence_compares_best_val_scores_of_both_budgets(score_pairs, expected_gain, expected_converged):
    runs = [
        make_run_result("a", 0, None, history=make_history([0, score, 0]), half_budget_history=make_history([half]))
        for score, half in score_pairs
    ]
    assert compute_doubling_gain(runs) == pytest.approx(expected_gain)
    assert is_converged(runs) == expected_converged
    assert not is_converged([*runs, replace(runs[0], half_budget_history=None)])


def test_fold_interval_is_at_least_that_of_test_images():
    rng = np.random.default_rng(0)
    runs, baseline_runs = ([simulate_test_results(rng, 1, np.zeros(20))] * 3 for _ in range(2))
    _, single_fold_margin = RowComparator().compare_folds(runs[:1], baseline_runs[:1], "ap50")
    _, margin = RowComparator().compare_folds(runs, baseline_runs, "ap50")
    assert margin == pytest.approx(single_fold_margin / 3**0.5, rel=0.1)


def test_comparator_pairs_seeds_of_rows_with_same_weights():
    rng = np.random.default_rng(0)
    runs = [simulate_test_results(rng, separation, np.zeros(40)) for separation in (0.3, 1, 2)]
    better_runs = [replace(run, figures={"ap50": run.figures["ap50"] + 0.004}) for run in runs]
    assert decide_verdict(*RowComparator().compare_rows(better_runs, runs, "ap50", same_weights=True)) == "supported"
    assert decide_verdict(*RowComparator().compare_rows(better_runs, runs, "ap50")) == "unclear"


@pytest.mark.slow
def test_comparator_takes_under_a_minute_for_7_rows_on_1000_images():
    rng = np.random.default_rng(0)
    evaluations_by_seed = [simulate_evaluations(rng, 1000, num_false_positives=90, num_gts=8) for _ in range(3)]
    runs = [study_results.TestResults.from_evaluations(evaluations, 0.4) for evaluations in evaluations_by_seed]
    rows = [[replace(run, groups=list(range(1000))) for run in runs] for _ in range(7)]
    start_time = process_time()
    comparator = RowComparator()
    for metric in ("ap50", "ap", "recall", "precision"):
        for row in rows[1:]:
            comparator.compare_rows(row, rows[0], metric)
    elapsed_seconds = process_time() - start_time
    print(f"{elapsed_seconds:.1f} s")
    assert elapsed_seconds < 60


def test_results_page_matches_row_files():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "build_results_page.py"))
    page = tool["PAGE_PATH"].read_text(encoding="utf-8")
    assert page.count("<!-- tables") == 4
    assert tool["rebuild_page"](page) == page
