"""Both papers' equations as printed: one question and one image at a time, with loops.

The weights come from the fast modules, so that outputs and gradients can be compared.
"""

import torch
import torchvision

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def gated_tanh(weight, bias, x):
    (W, W_gate), (b, b_gate) = weight.chunk(2), bias.chunk(2)
    return torch.tanh(W @ x + b) * torch.sigmoid(W_gate @ x + b_gate)


def language_branch(module, settings, branch, w):
    N, count, scale = len(w), len(settings.scales), settings.scales[branch]
    w_f = list(w)
    if settings.masked_attention:
        U_p, V_p = module.U_p.weight.chunk(count)[branch], module.V_p.weight.chunk(count)[branch]
        W_p = module.W_p.weight[branch].T
        w_p = [
            torch.cat([w[i], w.new_tensor([i + 1])]) if settings.word_positions else w[i]
            for i in range(N)
        ]  # 1
        for i in range(N):
            inside = [scale == "all" or abs(i - j) <= (scale - 1) / 2 for j in range(N)]
            m = w.new_tensor([0 if is_inside else -torch.inf for is_inside in inside])  # 2
            s = torch.cat([W_p @ torch.relu(U_p @ w_p[i] + V_p @ w_p[j]) for j in range(N)])  # 3
            alpha = torch.softmax(s + m, 0)  # 5
            w_f[i] = w_c = sum(alpha[j] * w[j] for j in range(N))  # 6
            if settings.fusion_gate:
                W_f, U_f = module.W_f.weight[branch].T, module.U_f.weight[branch].T
                g = torch.sigmoid(W_f @ w_c + U_f @ w[i])  # 7
                w_f[i] = g * w_c + (1 - g) * w[i]  # 8
    if not settings.attentive_pooling:
        return sum(w_f) / N
    U_s, W_s = module.U_s.weight[branch].T, module.W_s.weight[branch].T
    a = torch.softmax(torch.cat([W_s @ torch.relu(U_s @ x) for x in w_f]), 0)  # 9, 10
    return sum(a[i] * w_f[i] for i in range(N))  # 11


def visual_relations(module, k, v):
    W_r, U_r, W_v = module.W_r.weight, module.U_r.weight, module.W_v.weight
    result = []
    for v_i in v:
        r = torch.stack([(W_r @ v_i) @ (U_r @ v_j) for v_j in v])  # 12
        top = r.argsort(descending=True)[:k]
        alpha = torch.softmax(r[top], 0)  # 13
        o = sum(weight * (W_v @ v[j]) for weight, j in zip(alpha, top, strict=True))  # 14
        result.append(module.scale * o + v_i)  # 15
    return torch.stack(result)


def gru(module, w):
    h = w.new_zeros(module.hidden_size)
    for x in w:
        x_r, x_z, x_n = (module.weight_ih_l0 @ x + module.bias_ih_l0).chunk(3)
        h_r, h_z, h_n = (module.weight_hh_l0 @ h + module.bias_hh_l0).chunk(3)
        z = torch.sigmoid(x_z + h_z)
        h = (1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + z * h
    return h


def logits(network, settings, tokens, v):
    w, top = network.embedding.weight[tokens], network.top
    if settings.model == "updown":
        q = gru(network.question.gru, w)
    elif settings.scales:
        branches = range(len(settings.scales))
        q = torch.cat([language_branch(network.question, settings, b, w) for b in branches])
    else:
        q = w.mean(0)
    if settings.model == "relation" and settings.visual_relations:
        v = visual_relations(network.relations, settings.top_k, v)
    a = top.attention
    f_a = torch.cat([a.f_a_image.weight, a.f_a_question.weight], 1), a.f_a_question.bias
    s = torch.cat([a.W_I.weight @ gated_tanh(*f_a, torch.cat([v_i, q])) for v_i in v])  # 16
    v_hat = sum(alpha * v_i for alpha, v_i in zip(torch.softmax(s, 0), v, strict=True))  # 17, 18
    fused = gated_tanh(top.f_v.weight, top.f_v.bias, v_hat)
    fused = fused * gated_tanh(top.f_q.weight, top.f_q.bias, q)
    matrix = top.output.weight
    if settings.answer_vectors:  # only another way to write the paper's one matrix
        matrix = matrix + top.shared.vectors @ top.shared.project.weight
    return matrix @ torch.relu(top.hidden(fused)) + top.output.bias


def self_attention(layer, x, h):
    """The second paper's equations, on x of (C, N) and a question state h."""
    f, g, k = layer.W_f.weight @ x, layer.W_g.weight @ x, layer.W_k.weight @ x
    s = f.T @ g  # s[i, j] = f(x_i)ᵀ g(x_j)
    o = torch.stack([k @ torch.softmax(s[:, j], 0) for j in range(x.shape[1])], 1)  # 1, 2
    if layer.modulation == "gamma":
        gamma = layer.W_h.weight @ h  # 4
        return (torch.sigmoid(gamma) if layer.sigmoid else gamma) * o + x  # 5
    if layer.modulation == "beta":
        p = layer.W_p.weight @ h + layer.W_p.bias
        o = o * torch.softmax((layer.W_q.weight @ x).T @ p, 0)  # 6
    return layer.gamma * o + x  # 3


def resnet(architecture, weights, stage, pixels, attention=None, h=None):
    """torchvision's own network, with self-attention hooked onto blocks' last convolutions."""
    net = torchvision.models.get_model(architecture).eval().requires_grad_(False)
    net.to(weights["conv1.weight"].dtype).load_state_dict(weights, strict=False)
    for (in_stage, number), layer in (attention or {}).items():
        block = getattr(net, f"layer{in_stage}")[number - 1]

        def hook(_module, _inputs, y, layer=layer):
            states = [None] * len(y) if h is None else h
            pairs = zip(y.flatten(2), states, strict=True)
            return torch.stack([self_attention(layer, *pair) for pair in pairs]).view(y.shape)

        getattr(block, "conv3", block.conv2).register_forward_hook(hook)
    x = (pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    layers = torch.nn.Sequential(*list(net.children())[: 4 + stage])
    return layers(x.permute(0, 3, 1, 2).to(net.conv1.weight.dtype)).flatten(2).mT
