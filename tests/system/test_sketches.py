import base64

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.system.sketches import sketch, unlike


def sample(network, names, channels, favour, scale=1):
    bias = np.random.default_rng(network).normal(0, favour, channels)
    for name in names:
        random = np.random.default_rng([network, name])
        values = bias + random.normal(size=channels) + random.normal(size=(4, channels))
        yield str(name), scale * values.clip(0)


@given(
    network=st.integers(0, 999),
    counts=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    channels=st.sampled_from([16, 64, 2048]),
    favour=st.sampled_from([0, 0.5, 3]),
)
def test_other_pictures_of_one_network_are_alike(network, counts, channels, favour):
    first = sketch(sample(network, range(counts[0]), channels, favour))
    second = sketch(sample(network, range(100, 100 + counts[1]), channels, favour))
    assert unlike(first, second) is None


@given(network=st.integers(0, 999))
def test_another_network_shows_in_three_ways(network):
    ours = sketch(sample(network, range(20), 256, 0.5))
    assert "channels" in unlike(ours, sketch(sample(network + 1, range(50, 70), 256, 0.5)))
    assert "scale" in unlike(ours, sketch(sample(network, range(50, 70), 256, 0.5, scale=4)))
    plain = [sketch(sample(each, range(8), 16, 0)) for each in (network, network + 1)]
    assert "same name" in unlike(*plain)


def test_a_real_detector_is_known_by_its_channels_whatever_its_boxes(shared):
    lines = (shared / "formats" / "train2014_obj36.tsv").read_text().splitlines()
    rows = [np.frombuffer(base64.b64decode(line.split("\t")[-1]), "<f4") for line in lines]
    images = [(str(number), row.reshape(36, -1)) for number, row in enumerate(rows)]
    fewer_boxes = [(name, features[:20]) for name, features in images]
    assert unlike(sketch(images), sketch(fewer_boxes)) is None
    assert unlike(sketch(images), sketch((name, row[:, ::-1]) for name, row in images))
