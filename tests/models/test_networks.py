import math
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from agent_tools import weights
from gymnasium import spaces
from torch import distributions, nn

from sb3_kindle.layout import Layout
from sb3_kindle.models.actions import ActionOptions, make_action_adapter
from sb3_kindle.models.credit import CreditAssigner
from sb3_kindle.models.critic import QNetworks
from sb3_kindle.models.encoder import Encoder
from sb3_kindle.models.fields import Frames
from sb3_kindle.models.gradient_step import GradientStep
from sb3_kindle.models.heads import ActionNetwork, PolicyOutput, Trunk, ValueReadout, encode_heads
from sb3_kindle.models.observations import ObservationAdapter, ObservationOptions
from sb3_kindle.models.optimizer import FlatAdam
from sb3_kindle.models.world_model import WorldModel
from sb3_kindle.stats import discounted_sums

HEADS = th.tensor([0, 1, 1, 0])


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def normal(*shape):
    return th.randn(*shape, dtype=th.float64)


def gradient_error(module, outputs):
    """The worst relative error, over the parameters, of the gradient along a random direction."""
    module.double()
    with th.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * th.randn_like(parameter))
    probes = [th.randn_like(output) for output in outputs()]

    def loss():
        return sum((output * probe).sum() for output, probe in zip(outputs(), probes, strict=True))

    errors, parameters = [], list(module.parameters())
    for parameter, gradient in zip(parameters, th.autograd.grad(loss(), parameters), strict=True):
        step = 1e-6 * th.randn_like(parameter)
        with th.no_grad():
            parameter += step
            above = loss()
            parameter -= 2 * step
            numeric = (above - loss()) / 2
            parameter += step
        errors.append(float(abs((gradient * step).sum() - numeric) / (abs(numeric) + 1e-9)))
    return max(errors)


def test_encoder_gradients_match_finite_differences():
    encoder, tokens = Encoder(5, 7, 6, nn.Tanh), normal(4, 5)
    assert gradient_error(encoder, lambda: [encoder(tokens)]) < 1e-4


def test_value_gradients_match_finite_differences():
    trunk = Trunk(6, [7, 5], nn.Tanh, True)
    readout = ValueReadout(5)
    latents = normal(4, 6)
    assert gradient_error(nn.ModuleList([trunk, readout]), lambda: [readout(trunk(latents), HEADS)]) < 1e-4


@pytest.mark.parametrize("continuous", [False, True])
def test_critic_gradients_match_finite_differences(continuous):
    critic = QNetworks(6, 3, continuous, 7, nn.Tanh)
    inputs = (normal(4, 6), normal(4, 3))
    assert gradient_error(critic, lambda: [critic(*inputs)]) < 1e-4


def test_new_returns_rescale_each_heads_value_without_changing_it():
    readout = ValueReadout(5)
    hidden = th.randn(4, 5)
    heads = th.arange(100) % 2
    readout.observe(normal(100), encode_heads(heads), 5000)
    nn.init.normal_(readout.output.weight)
    before = readout.returns.to_returns(readout(hidden, HEADS), HEADS)
    readout.observe((7 + 30 * normal(100)) * (1 + 4 * heads), encode_heads(heads), 5000)
    assert 10 < readout.returns.std[0] < readout.returns.std[1] / 2
    th.testing.assert_close(readout.returns.to_returns(readout(hidden, HEADS), HEADS), before, atol=1e-4, rtol=0)


def test_policy_gradients_match_finite_differences():
    network = ActionNetwork(Trunk(6, [7, 5], nn.Tanh, True), 2, 6, 3, nn.Tanh, True)
    inputs = (normal(4, 6), normal(4, 2))
    assert gradient_error(network, lambda: network.compute_outputs(*inputs)) < 1e-4


def test_world_model_gradients_match_finite_differences():
    model, latents, actions = WorldModel(5, 6, 3, 7, nn.Tanh), normal(4, 6), normal(4, 3)
    # The expected error reads a detached hidden layer, so its gradient is true for its own weights only.
    rest = nn.ModuleList(child for child in model.children() if child is not model.predicted_error)
    model.double()
    step_rms = normal(4, 1).abs()
    assert gradient_error(rest, lambda: [model(latents, actions, step_rms)[0], model.decoder(latents)]) < 1e-4
    assert gradient_error(model.predicted_error, lambda: [model(latents, actions, step_rms)[1]]) < 1e-4


def test_credit_assigner_gradients_match_finite_differences():
    assigner, ages = CreditAssigner(4, 2, 3, nn.Tanh), th.tensor([[9, 9, 0, 1], [1, 2, 3, 4]])
    inputs = (normal(2, 7, 6), normal(2, 7, 3), normal(2, 4, 3), ages, 4)
    assert gradient_error(assigner, lambda: [*assigner(*inputs), assigner.direct_effects(*inputs[:2])]) < 1e-4


@pytest.mark.parametrize("shape", [(20,), (3, 5, 5)], ids=["wide", "grid"])
def test_input_network_gradients_match_finite_differences(shape):
    adapter = ObservationAdapter(spaces.Box(-1, 1, shape), ObservationOptions(token_dim=8, convolve_grids=True))
    observations = normal(4, *shape)
    assert gradient_error(adapter, lambda: [adapter([observations])]) < 1e-4


def test_the_encoder_is_born_xavier_uniform():
    for layer in Encoder(64, 128, 32, nn.ReLU).modules():
        if isinstance(layer, nn.Linear):
            bound = math.sqrt(6 / sum(layer.weight.shape))
            assert layer.weight.abs().max() <= bound
            assert layer.weight.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.05)


def test_flat_adam_takes_the_steps_of_torchs_adam():
    ours, inputs = nn.Linear(3, 2), th.randn(8, 3)
    theirs = deepcopy(ours)
    for layer, kind in ((ours, FlatAdam), (theirs, th.optim.Adam)):
        optimizer = kind(layer.parameters(), lr=0.05, betas=(0.8, 0.9), eps=1e-3)
        for _ in range(20):
            optimizer.zero_grad()
            layer(inputs).square().mean().backward()
            optimizer.step()
    th.testing.assert_close(weights(ours), weights(theirs))


def test_xor_reaches_zero_loss_within_500_gradient_steps():
    encoder = Encoder(2, 32, 16, nn.ReLU)
    head = ActionNetwork(Trunk(16, [32], nn.ReLU, True), 2, 16, 1, nn.ReLU, True)
    inputs, targets = th.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), th.tensor([[0.0], [1], [1], [0]])

    def loss(inputs, targets):
        return (head(encoder(inputs), inputs, 0).outputs - targets).square().mean(), {}

    groups = [{"params": list(module.parameters()), "name": str(n)} for n, module in enumerate((encoder, head))]
    step = GradientStep(loss, FlatAdam(groups, lr=2e-3), [0, 1], th.tensor(0.5))
    for _ in range(500):
        step(inputs, targets)
    assert loss(inputs, targets)[0] < 1e-4


def test_advantages_are_discounted_sums_that_stop_at_an_ending():
    deltas, decays = th.tensor([[1.0], [2], [4], [8]]), th.tensor([[0.5], [0], [0.5], [0.5]])
    assert discounted_sums(deltas, decays)[:, 0].tolist() == [2, 2, 8, 8]


@pytest.mark.parametrize("length", [1, 2, 3, 17, 64, 100])
def test_discounted_sums_follow_their_recurrence_at_any_length(length):
    terms, decays = normal(length, 3), th.rand(length, 3).double() * (th.rand(length, 3) > 0.1)
    sums = discounted_sums(terms, decays)
    th.testing.assert_close(sums, terms + decays * th.cat([sums[1:], th.zeros(1, 3)]))


@pytest.mark.parametrize("sizes", [[3], [3, 4]])
@pytest.mark.parametrize("masked", [False, True])
def test_discrete_actions_have_their_true_log_probability_and_entropy(sizes, masked):
    adapter, head = make_action_adapter(spaces.MultiDiscrete(sizes), ActionOptions(16, 4)), th.randn(6, 16)
    legal = (th.arange(sum(sizes)) % 3 != 1).expand(6, -1) if masked else None
    samples = adapter.choose(PolicyOutput(head, head, 0), adapter.draw_noise(6), legal)
    stats = adapter.stats(PolicyOutput(head, head, 0), adapter.encode(samples), legal)
    logits = head[:, : sum(sizes)].where(legal, -math.inf) if masked else head[:, : sum(sizes)]
    groups = [distributions.Categorical(logits=part) for part in logits.split(sizes, 1)]
    th.testing.assert_close(stats.log_prob, sum(g.log_prob(samples[:, n]) for n, g in enumerate(groups)))
    th.testing.assert_close(stats.entropy, sum(group.entropy() for group in groups))


def test_discrete_actions_are_drawn_with_their_probabilities():
    adapter, head = make_action_adapter(spaces.Discrete(3), ActionOptions(8, 4)), th.full((20_000, 8), 9.0)
    head[:, :3] = th.tensor([0.1, 0.3, 0.6]).log()
    samples = adapter.choose(PolicyOutput(head, head, 0), adapter.draw_noise(20_000), None)
    assert (samples.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.015)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize("head_index", [0, 1])
def test_continuous_actions_have_the_density_that_they_are_drawn_from(use_sde, head_index):
    space = spaces.Box(np.float32([0, -1]), np.float32([10, 1]))
    adapter = make_action_adapter(space, ActionOptions(8, 4, use_sde=use_sde, sigma_per_head=True))
    adapter.log_std.data[1] -= 1.0
    head, hidden = th.randn(8).expand(40_000, 8), (th.rand(4) + 0.5).expand(40_000, 4)
    output = PolicyOutput(head, hidden, th.full((40_000,), head_index))
    with th.no_grad():
        samples = adapter.choose(output, adapter.draw_noise(40_000), None)
        stats = adapter.stats(output, adapter.encode(samples), None)
    fitted = distributions.Normal(samples.mean(0), samples.std(0))
    assert (stats.log_prob - fitted.log_prob(samples).sum(1)).abs().mean() < 0.03
    assert stats.entropy[0].item() == pytest.approx(fitted.entropy().sum().item(), abs=0.03)


def test_a_grids_pooled_features_do_not_depend_on_where_a_thing_is():
    reader = ObservationAdapter(spaces.Box(0, 1, (2, 8, 8)), ObservationOptions(convolve_grids=True)).readers[0]
    grids = th.zeros(3, 2, 8, 8)
    grids[0, 0, 2, 2] = grids[1, 0, 5, 3] = grids[2, 1, 2, 2] = 1
    here, there, other = reader(grids)[:, -reader.n_pooled :]
    assert th.allclose(here, there) and not th.allclose(here, other)


def _frames(shape):
    th.manual_seed(0)
    reader = Frames(Layout(spaces.Box(0, 255, shape, np.uint8)).fields[0], normalize_images=True)
    return reader, th.randint(256, (16, *shape), dtype=th.uint8)


@pytest.mark.parametrize("shape", [(4, 84, 84), (63, 50, 3)])
def test_the_convolution_over_patches_is_the_plain_one(shape):
    reader, images = _frames(shape)
    layer, images = reader.network[0], images.reshape(16, *reader.field.image_shape) / 255
    th.testing.assert_close(layer(images), th.nn.Conv2d.forward(layer, images))


@pytest.mark.gpu
def test_features_and_gradients_in_a_gpus_bfloat16_are_close_to_float32s():
    def results(reader, images):
        features = reader(images)
        gradients = th.autograd.grad(features.square().sum(), list(reader.parameters()))
        return features.flatten().cpu(), th.cat([gradient.flatten() for gradient in gradients]).cpu()

    reader, images = _frames((4, 84, 84))
    for expected, found in zip(results(reader, images), results(reader.cuda(), images.cuda()), strict=True):
        assert 1e-4 < (found - expected).norm() / expected.norm() < 0.05
