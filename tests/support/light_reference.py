"""The light model for one question, in loops and float64, from the fast model's weights."""

import math

import torch
from torch.nn import functional


def standard(layer, x):
    return (x * layer.scale.double() + layer.shift.double()).clamp(-8, 8)


def linear(layer, x):
    y = layer.weight.double() @ x
    return y if layer.bias is None else y + layer.bias.double()


def windows(side, count):
    """The places that each of `count` pooled ones averages. Uneven ones overlap."""
    return [range(n * side // count, math.ceil((n + 1) * side / count)) for n in range(count)]


def pooled(maps, grid, smaller):
    return [
        torch.stack([maps[row * grid[1] + column] for row in rows for column in columns]).mean(0)
        for rows in windows(grid[0], smaller[0])
        for columns in windows(grid[1], smaller[1])
    ]


def position(row, column, grid):
    values = []
    for place in ((row + 0.5) / grid[0], (column + 0.5) / grid[1]):
        angles = [place * math.pi * wave for wave in range(1, 9)]
        values += [*map(math.sin, angles), *map(math.cos, angles)]
    return torch.tensor(values, dtype=torch.float64)


def steps(layer, question, glimpse, side):
    """The chance of moving by each length, from 1 - side to side - 1."""
    lengths = range(1 - side, side)
    logits = linear(layer, question).view(4, -1)[glimpse]
    chances = (logits - 0.1 * torch.tensor(lengths).double() ** 2).softmax(0)
    return dict(zip(lengths, chances, strict=True))


def glimpses(layer, places, question, grid):
    """The output, and the mean attention."""
    cells = [(row, column) for row in range(grid[0]) for column in range(grid[1])] if grid else []
    x = []
    for at, v in enumerate(places):
        one = linear(layer.project, v)
        one = one + linear(layer.place, position(*cells[at], grid)) if grid else one
        x.append(functional.layer_norm(one + linear(layer.mix, functional.gelu(one)), (64,)))
    x = torch.stack(x)
    scores = [0.3 * x @ query / 8 for query in linear(layer.queries, question).view(8, 64)]
    maps = [score.softmax(0) for score in scores[:4]]
    for glimpse in range(4 if grid else 0):
        down = steps(layer.down, question, glimpse, grid[0])
        across = steps(layer.across, question, glimpse, grid[1])
        moved = torch.stack(
            [
                sum(
                    weight * down[row - from_row] * across[column - from_column]
                    for weight, (from_row, from_column) in zip(maps[glimpse], cells, strict=True)
                )
                for row, column in cells
            ]
        )
        maps.append((moved + 1e-6) / (moved + 1e-6).sum())
    counts = torch.stack([score.sigmoid().sum() * 8 / len(x) - 4 for score in scores[4:]])
    seen = torch.cat([*(weights @ x for weights in maps), counts])
    return linear(layer.output, 0.3 * seen), torch.stack(maps).mean(0)


def grounding(layer, places, words, answers, asked, q):
    """`places` starts with the whole picture."""
    normal = [functional.layer_norm(word, word.shape) for word in words]
    keys, query = [linear(layer.keys, w) for w in normal], linear(layer.query, asked)
    about = torch.stack([key[0] + 0.05 * key[1:] @ query for key in keys]).softmax(0)
    where = sum(share * places[1:] @ word for share, word in zip(about, words, strict=True))
    seen = (where * (3 * layer.sharpness.double()).exp()).softmax(0) @ places[1:]
    trust, *weights = linear(layer.weights, q)
    result = 0.3 * trust * (answers @ seen)

    each = [[places[0] @ w, 2 * (places[1:] @ w).exp().mean().log() - 0.3] for w in words]
    each = 2.5 * torch.stack([torch.stack(pair) for pair in each])
    gate, chosen = torch.stack([0.3 * linear(layer.matters, w) for w in normal]).T
    sums = [gate.sigmoid() @ each, chosen.softmax(0) @ each, each[-1]]
    sums += [each.amax(0).clamp_min(0) - 1, each.amin(0).clamp_max(0) + 1]
    weights = torch.stack(weights) * 0.1 + 3 * layer.usual + torch.tensor([0.15] * 2 + [0] * 8)
    polarity = functional.pad(layer.polarity, (0, len(result) - len(layer.polarity)))
    return result + 10 * (weights @ torch.cat(sums)) * polarity


def logits(network, words, sentence, maps, summary=None, priors=None, new=None, **more):
    """`maps` is (locations, channels) without padding; `new` has untrained answers' vectors."""
    asked = standard(network.sentence, sentence) + network.words.weight[words].double().sum(0)
    value, gate = linear(network.question, asked).chunk(2)
    fused = q = value.tanh() * gate.sigmoid()
    if network.settings.image:
        whole = standard(network.summary, maps.mean(0) if summary is None else summary)
        fused = q * (1 + linear(network.whole, 0.3 * whole).tanh())
    if network.glimpses is not None:
        places = pooled(maps, network.shape.grid, network.grid) if network.grid else maps
        places = [0.3 * standard(network.locations, v) for v in places]
        fused = fused + glimpses(network.glimpses, places, asked, network.grid)[0]
    hidden = linear(network.hidden, fused).relu()
    result, vectors = linear(network.output, hidden), network.shared.vectors.double()
    trained = [at for at, never in enumerate(network.untrained) if not never]
    rare = result[trained[len(trained) * 3 // 4 :]].mean()
    result = torch.stack([result[at] if at in trained else rare for at in range(len(result))])
    if new is not None:  # each starts as the mean of the rarest quarter of the answers
        rare = result[-(len(result) // 4) :].mean()
        result, vectors = torch.cat([result, rare.expand(len(new))]), torch.cat([vectors, new])
    result = result + vectors @ linear(network.shared.project, hidden)
    if priors is not None:
        trust = network.trust.start.double() + 0.3 * linear(network.trust, q)
        result = result + sum(share * prior for share, prior in zip(trust, priors, strict=True))
    if "grounds" in more:
        result = result + grounding(network.grounding, *more["grounds"], asked, q)
    for answer, kind in more.get("named", ()):
        anywhere, offered = 0.9 * linear(network.named, q)
        bonus = [0, anywhere, anywhere + offered + 3][kind]
        result = result + bonus * (torch.arange(len(result)) == answer)
    return result
