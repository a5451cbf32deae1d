import numpy as np
import pytest
import torch

from pipeline.models.catalogue import build_model
from pipeline.models.grouping import Grouping
from pipeline.models.interface import Grounds, Shape
from pipeline.settings import ModelSettings
from tests.models.test_models import IMAGE_OF, QUESTIONS, batch_of
from tests.support import light_reference
from tests.support.project import relative_error

ANSWERS, UNITS, CHANNELS, GROUND_UNITS = 10, 6, 16, 7
BOXES = [9, 2, 6]


def test_glimpses_are_left_to_find_things_for_themselves():
    shape = make((3, 3), grounded=True, glimpses=False).shape
    assert build_model(ModelSettings(model="light", glimpses=True), shape).grounding is None


def test_glimpses_must_answer_some_training_questions_without_the_priors():
    network = make((3, 3), (0.35,), dropout=0.5).train()
    batch = batch_of(QUESTIONS, IMAGE_OF, torch.randn(3, 9, CHANNELS).half())
    priors = torch.randn(len(QUESTIONS), 1, ANSWERS, requires_grad=True)
    batch = batch._replace(sentences=torch.randn(len(QUESTIONS), UNITS), priors=priors)

    def used():
        return torch.autograd.grad(network(batch).logits.sum(), priors)[0].any(2)

    assert 0.3 < torch.cat([used() for _ in range(20)]).float().mean() < 0.7
    assert network.eval() and used().all()


def make(grid, priors=(), summary_units=0, grounded=False, **changes):
    """With every tensor random, since several start at zero and would hide what follows them."""
    torch.manual_seed(0)
    shape = Shape(10, 1, ANSWERS, CHANNELS, grid, torch.float32, UNITS, summary_units, priors)
    shape = shape._replace(ground_units=GROUND_UNITS * grounded, named=grounded)
    network = build_model(ModelSettings(model="light", classifier_width=16, **changes), shape)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 2 * tensor.shape[-1] ** -0.5)
    network.untrained[[2, 7]] = grounded
    if grounded:  # or attention would be even or all on one place, and its gradient mere rounding
        network.grounding.sharpness.data.fill_(0.1)
    return network.eval()


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((3, 3), {}),
        ((2, 14), {"priors": (0.35, 0.5), "summary_units": 5}),  # pooled by two
        ((9, 2), {"summary_units": 5}),  # pooled unevenly
        (None, {}),
        ((3, 3), {"glimpses": False}),
        ((3, 3), {"priors": (0.35, 0.5), "summary_units": 5, "grounded": True, "glimpses": False}),
        ((3, 3), {"image": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("new_answers", [0, 2])
def test_outputs_and_gradients_equal_the_slow_version(grid, options, new_answers):
    network, count = make(grid, **options), len(QUESTIONS)
    features = torch.randn(3, grid[0] * grid[1] if grid else 9, CHANNELS).half()
    extras = {
        "summary": torch.randn(count, 5) if "summary_units" in options else None,
        "priors": torch.randn(count, 2, ANSWERS + new_answers) if "priors" in options else None,
    }
    sentences = torch.randn(count, UNITS)
    new = torch.randn(new_answers, UNITS) if new_answers else None
    batch = batch_of(QUESTIONS, IMAGE_OF, features, None if grid else BOXES)
    places, answers = torch.randn(3, 5, 7) / 3, torch.randn(ANSWERS + new_answers, GROUND_UNITS)
    vectors, named = torch.randn(10, GROUND_UNITS), torch.tensor([[[1, 1], [9, 2], [0, 0]]] * count)
    if grounded := "grounded" in options:
        by_image = Grouping.of(np.bincount(IMAGE_OF, [*map(len, QUESTIONS)]).astype(int))
        grounds = Grounds(places, vectors[batch.words.tokens], by_image, answers)
        batch = batch._replace(grounds=grounds, named=named)
    fast = network(batch._replace(sentences=sentences, new_answers=new, **extras)).logits

    def slowly(row):
        maps = features[IMAGE_OF[row], : None if grid else BOXES[IMAGE_OF[row]]].double()
        own = {name: rows[row].double() for name, rows in extras.items() if rows is not None}
        own |= {"new": new.double()} if new_answers else {}
        if grounded:
            parts = (places[IMAGE_OF[row]], vectors[QUESTIONS[row]], answers)
            own |= {"grounds": [part.double() for part in parts], "named": named[row].tolist()}
        return light_reference.logits(network, QUESTIONS[row], sentences[row].double(), maps, **own)

    slow = torch.stack([slowly(row) for row in range(count)])
    # The fast model has no float64 form. float32 rounds each of its sums by about 1e-7.
    assert relative_error(fast.detach(), slow.detach()) < 1e-5
    direction, weights = torch.randn_like(fast), dict(network.named_parameters())
    gradients = [torch.autograd.grad(out, weights.values(), direction) for out in (fast, slow)]
    for name, ours, theirs in zip(weights, *gradients, strict=True):
        assert relative_error(ours, theirs) < 1e-4, name


def test_a_picture_is_read_alike_whatever_boxes_its_neighbours_have():
    network, features = make(None), torch.randn(3, 9, CHANNELS).half()
    sentences = torch.randn(len(QUESTIONS), UNITS)
    together = batch_of(QUESTIONS, IMAGE_OF, features, BOXES)._replace(sentences=sentences)
    alone = batch_of(QUESTIONS[3:4], [1], features[:, :2])._replace(sentences=sentences[3:4])
    torch.testing.assert_close(network(together).logits[3], network(alone).logits[0])


def test_the_attention_is_the_mean_of_the_glimpses():
    layer, v, question = make((3, 3)).glimpses, torch.randn(1, 9, CHANNELS), torch.randn(1, UNITS)
    batch = batch_of(QUESTIONS[:1], [0], v)._replace(
        images=Grouping.of(torch.ones(1).long().numpy())
    )
    slow = light_reference.glimpses(layer, v[0].double(), question[0].double(), (3, 3))[1]
    torch.testing.assert_close(layer(v, question, batch, 0)[1][0], slow.float())
