import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.batching import ordered_plan, shuffled_plan
from pipeline.models.catalogue import build_model
from pipeline.models.grouping import Grouping, Words
from pipeline.models.interface import Batch, Shape, apply
from pipeline.models.kernels import gated_scores
from pipeline.settings import ModelSettings
from pipeline.store.coding import Coded
from tests.support import reference
from tests.support.project import relative_error

QUESTIONS = [[3], [1, 2, 3, 4, 5, 6, 7, 8, 9], [4, 4, 0], [5, 1], [9, 8, 7, 6]]
IMAGE_OF = [0, 0, 0, 1, 2]


def make(dtype=torch.float64, **changes):
    plain = {"normalize": "none", "location_positions": False, "classifier_width": 16}
    settings = ModelSettings(**plain | {"scales": (3, 5, "all"), "top_k": 4} | changes)
    torch.manual_seed(0)
    network = build_model(settings, Shape(10, 8, 7, 16, (3, 3), dtype)).eval()
    if network.relations is not None:
        network.relations.scale.data.fill_(0.7)  # at λ = 0 the visual relations would go untested
    if network.top.shared is not None:
        network.top.shared.vectors.copy_(torch.randn(7, 8))
    return settings, network.to(torch.promote_types(dtype, torch.float32))


def batch_of(questions, image_of, features, boxes=None):
    words = Words.of(np.concatenate(questions), np.array([len(q) for q in questions]))
    images, counts = np.unique(image_of, return_counts=True)
    mask = None if boxes is None else torch.arange(9) < torch.tensor(boxes)[images, None]
    return Batch(words, Grouping.of(counts), Coded(features[images], None), mask)


@pytest.fixture
def features():
    return torch.randn(3, 9, 16, generator=torch.Generator().manual_seed(1)).half()


@pytest.mark.parametrize("boxes", [None, [9, 2, 6]])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scales": ()},
        {"scales": (1,)},
        {"word_positions": False},
        {"masked_attention": False},
        {"fusion_gate": False},
        {"attentive_pooling": False},
        {"visual_relations": False},
        {"top_k": 100},
        {"answer_vectors": False},
        {"model": "updown"},
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_the_equations(changes, boxes, features):
    settings, network = make(**changes)
    fast = network(batch_of(QUESTIONS, IMAGE_OF, features, boxes)).logits
    maps = [image[:count].double() for image, count in zip(features, boxes or [9] * 3, strict=True)]
    pairs = zip(QUESTIONS, IMAGE_OF, strict=True)
    slow = torch.stack([reference.logits(network, settings, q, maps[i]) for q, i in pairs])
    # In float64 the two differ only by the order of their sums.
    torch.testing.assert_close(fast, slow, rtol=1e-9, atol=1e-12)
    direction, weights = torch.randn_like(fast), dict(network.named_parameters())
    gradients = [torch.autograd.grad(out, weights.values(), direction) for out in (fast, slow)]
    for name, ours, theirs in zip(weights, *gradients, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-13, msg=name)
        assert theirs.any() or settings.scales == (1,), name


@pytest.mark.parametrize("model", ["relation", "updown"])
def test_an_answer_does_not_depend_on_the_rest_of_its_batch(model, features):
    _, network = make(model=model)
    together = network(batch_of(QUESTIONS, IMAGE_OF, features)).logits
    for row, (question, image) in enumerate(zip(QUESTIONS, IMAGE_OF, strict=True)):
        alone = network(batch_of([question], [image], features)).logits[0]
        torch.testing.assert_close(alone, together[row])


def test_bfloat16_stays_close_to_float32(features):
    batch = batch_of(QUESTIONS, IMAGE_OF, features)
    models = (make(dtype, top_k=9)[1] for dtype in (torch.float32, torch.bfloat16))
    exact, rounded = (apply(model, model.shape, batch).logits for model in models)
    assert rounded.dtype == torch.bfloat16
    assert relative_error(rounded.detach().float(), exact.detach()) < 0.02  # 8 bits a value


def test_gated_scores_in_several_pieces_an_image(monkeypatch):
    monkeypatch.setattr(gated_scores, "SCRATCH_VALUES", 2 * 3 * 8)
    inputs = [torch.randn(s, dtype=torch.float64).requires_grad_() for s in ((2, 3, 8), (6, 8), 4)]
    images = Grouping.of(np.array([5, 1]))
    assert torch.autograd.gradcheck(lambda *x: gated_scores.gated_scores(*x, images), inputs)


counts = st.lists(st.integers(0, 40), min_size=1, max_size=20).filter(any)


@given(counts, st.integers(1, 32), st.integers(1, 8), st.integers(0, 9))
def test_a_plan_visits_every_question_once(counts, batch_size, limit, seed):
    images = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    ordered = ordered_plan(images, batch_size, limit)
    for plan in (shuffled_plan(images, batch_size, limit, (seed, 1)), ordered):
        assert sorted(np.concatenate(plan)) == list(range(len(images)))
        assert all(0 < len(rows) <= batch_size for rows in plan)
    assert all(len(set(images[rows])) <= limit for rows in ordered)


def test_batches_group_questions_by_image_and_change_each_epoch():
    images = np.arange(4000) % 800
    first, again, second = (shuffled_plan(images, 100, 8, (0, epoch)) for epoch in (1, 1, 2))
    assert max(len(set(images[rows])) for rows in first) == 20
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
