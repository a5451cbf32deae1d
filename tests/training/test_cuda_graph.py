"""Frames are for CUDA graphs, but that their filler changes nothing can be seen on any device."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.system.prefetch import map_tensors
from pipeline.training.cuda_graph import Capacity, PaddedBatch
from pipeline.training.targets import BatchTargets, TrainBatch
from tests.models.test_models import batch_of, make

question = st.lists(st.integers(0, 9), min_size=1, max_size=9)
asked = st.lists(st.tuples(st.integers(0, 2), question), min_size=1, max_size=9).map(sorted)
boxes = st.none() | st.lists(st.integers(1, 9), min_size=3, max_size=3)


def train_batch_of(asked, boxes=None, device="cpu"):
    image_of, questions = zip(*asked, strict=True)
    features = torch.randn(3, 9, 16, generator=torch.Generator().manual_seed(len(asked))).half()
    batch = batch_of(questions, image_of, features, boxes)
    if boxes:  # as the store gives them: cut to the longest list, and no mask if all are as long
        most = max(np.array(boxes)[list(image_of)])
        mask = batch.mask[:, :most]
        codes = batch.features._replace(codes=batch.features.codes[:, :most])
        batch = batch._replace(features=codes, mask=None if mask.all() else mask)
    ones = torch.ones(len(asked))
    wanted = BatchTargets(torch.arange(len(asked)) * 7, ones, ones, ones[:1])
    return map_tensors(lambda tensor: tensor.to(device), TrainBatch(batch, wanted))


def learn(network, lesson):
    network.zero_grad()
    logits, wanted = network(lesson.batch).logits, lesson.wanted
    loss = (logits.logsumexp(1) * wanted.counted).sum()
    loss = loss - (logits.flatten().index_select(0, wanted.cells) * wanted.weights).sum()
    loss.backward()
    return loss.detach()


def outcome(network, loss):
    return [loss.clone(), *(parameter.grad.clone() for parameter in network.parameters())]


@given(st.lists(st.tuples(asked, boxes), min_size=1, max_size=3))
@example([([(0, [1])], [3, 3, 3]), ([(0, [1])], None)])  # neither has a mask of its own
def test_filler_changes_neither_the_loss_nor_a_gradient(batches):
    network, lessons = make()[1], [train_batch_of(*batch) for batch in batches]
    room = Capacity.of(lessons[0])
    for lesson in lessons:
        room = room.grown(Capacity.of(lesson))
    frame = PaddedBatch(room, lessons[0])
    for lesson in lessons:
        frame.hold(lesson)
        framed = outcome(network, learn(network, frame.given))
        torch.testing.assert_close(framed, outcome(network, learn(network, lesson)))
