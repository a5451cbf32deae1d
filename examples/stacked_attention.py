"""Stacked Attention Networks (Yang et al. 2016) as a model of one's own.

pipeline train --set model=stacked_attention:StackedAttention --set model.hops=2
"""

import torch
from torch import nn

import pipeline


class StackedAttention(pipeline.Model):
    def __init__(self, settings, shape, hops=2, width=512):
        super().__init__(settings, shape)
        self.words = pipeline.WordVectors(shape)
        self.phrases = nn.Conv1d(shape.word_units, width, 3, padding=1)
        self.regions = nn.Sequential(nn.LayerNorm(shape.channels), nn.Linear(shape.channels, width))
        self.keys = nn.ModuleList(nn.Linear(width, width // 4, bias=False) for _ in range(hops))
        self.queries = nn.ModuleList(nn.Linear(width, width // 4) for _ in range(hops))
        self.scores = nn.ModuleList(nn.Linear(width // 4, 1, bias=False) for _ in range(hops))
        self.output = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(width, shape.answers))

    def forward(self, batch):
        questions, images = batch.words.questions, batch.images
        w = questions.pad(self.words(batch.words))  # (B, N, units)
        phrases = questions.unpad(self.phrases(w.mT).mT.tanh())  # one for each real word
        u = questions.pad(phrases, -1).amax(1)  # (B, width)
        regions = self.regions(batch.features.decode()).tanh()  # (I, K, width): once an image
        for key, query, score in zip(self.keys, self.queries, self.scores, strict=True):
            s = score((images.spread(key(regions)) + query(u)[:, None]).tanh())[..., 0]  # (B, K)
            if batch.mask is not None:
                s = s.masked_fill(~images.spread(batch.mask), -torch.inf)
            attention = s.softmax(1)
            u = u + images.unpad(images.pad(attention) @ regions)
        return pipeline.Output(self.output(u), attention)
