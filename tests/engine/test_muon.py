from copy import deepcopy

import pytest
import torch
from torch import nn

from mmfruit.engine.muon import CholeskyMuon, orthogonalize_matrix


def make_network():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 64, 3), nn.Conv2d(64, 32, 1), nn.Conv2d(32, 1, 1))
    return network.to(memory_format=torch.channels_last)


def run_steps(network, optimizer, step_count):
    images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(step_count):
        loss = (network(images) - images[:, :1, 2:6, 2:6]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize("shape", [(32, 128), (128, 32)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
def test_orthogonalize_matrix_equalizes_singular_values_and_keeps_descent_direction(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = scale * (left * torch.linspace(1, 10, 32)) @ right
    result = orthogonalize_matrix(matrix)
    assert result.square().mean() == pytest.approx(1, rel=1e-4)
    assert torch.linalg.cond(result) < 1.3
    assert (result * matrix).sum() > 0.7 * result.norm() * matrix.norm()


def test_orthogonalize_matrix_accepts_zero_and_rank_one():
    assert not orthogonalize_matrix(torch.zeros(32, 64)).any()
    assert orthogonalize_matrix(torch.ones(512, 512)).square().mean() == pytest.approx(1, rel=1e-3)


def test_step_updates_wide_layers_by_muon_and_others_by_adamw():
    initial_network, network, adamw_network = make_network(), make_network(), make_network()
    run_steps(network, CholeskyMuon(network.parameters(), lr=0.01, weight_decay=0), 1)
    run_steps(adamw_network, torch.optim.AdamW(adamw_network.parameters(), lr=0.01, weight_decay=0), 1)
    for name, parameter in network.named_parameters():
        if name in {"1.weight", "2.weight"}:
            update = (parameter - initial_network.get_parameter(name)).detach()
            assert update.square().mean().sqrt() == pytest.approx(0.002, rel=1e-3)
        else:
            assert torch.equal(parameter, adamw_network.get_parameter(name))


def test_restored_optimizer_gives_same_weights_and_reduces_loss():
    network = make_network()
    optimizer = CholeskyMuon(network.parameters(), lr=0.003, fused=True)
    initial_loss = run_steps(network, optimizer, 1)
    restored_network = deepcopy(network)
    restored_optimizer = CholeskyMuon(restored_network.parameters(), fused=True)
    restored_optimizer.load_state_dict(deepcopy(optimizer.state_dict()))
    assert run_steps(network, optimizer, 30) == run_steps(restored_network, restored_optimizer, 30) < initial_loss / 4


def test_grad_scaler_skips_step_after_overflow():
    network = make_network()
    optimizer = CholeskyMuon(network.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(network(torch.ones(1, 3, 8, 8)).sum() * 1e38).backward()
    scaler.step(optimizer)
    assert all(map(torch.equal, network.parameters(), make_network().parameters(), strict=True))
