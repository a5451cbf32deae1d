import math

import pytest
import torch

from pipeline.models.locations import Locations, position_code


def test_standardising_centres_each_channel_and_gives_every_location_one_length():
    torch.manual_seed(0)
    v = torch.randn(40, 9, 16) * torch.logspace(-0.3, 0.7, 16) + torch.arange(16)
    locations = Locations(16, "standard", None)
    locations.calibrate(part.flatten(0, 1) for part in v.split([3, 30, 7]))
    mean, spread = v.mean((0, 1)), v.std((0, 1), correction=0)
    centred = (v - mean) / (spread + 0.01 * spread.square().mean().sqrt())
    expected = 0.1 * math.sqrt(16) * centred / centred.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(locations(v.clone(), torch.float32), expected, atol=1e-5, rtol=1e-4)


def test_a_channel_that_is_silent_in_the_sample_is_not_blown_up():
    sample = torch.randn(100, 4) * torch.tensor([1, 1, 1, 0])
    locations = Locations(4, "standard", None)
    locations.calibrate([sample])
    assert locations.scale[3] < 150


@pytest.mark.parametrize(("normalize", "expected"), [("none", [3, 4]), ("unit", [0.6, 0.8])])
def test_the_other_normalisations(normalize, expected):
    prepared = Locations(2, normalize, None)(torch.tensor([[[3.0, 4.0]]]), torch.float32)
    assert prepared.flatten().tolist() == pytest.approx(expected)


def test_position_codes_follow_the_locations_row_by_row():
    prepared = Locations(1, "none", (2, 3))(torch.full((1, 6, 1), 7.0), torch.float32)[0]
    for at, values in enumerate(prepared):
        centre = ((at // 3 + 0.5) / 2, (at % 3 + 0.5) / 3)
        waves = [
            wave(math.pi * n * x)
            for x in centre
            for wave in (math.sin, math.cos)
            for n in range(1, 9)
        ]
        assert values.tolist() == pytest.approx([7, *waves], abs=1e-5)


def test_the_slowest_wave_tells_left_from_right():
    assert (position_code(1, 14)[:, 24].diff() < 0).all()
