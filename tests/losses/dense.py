"""Each loss written out on the whole batch, with nothing from the package."""

import torch
import torch.nn.functional as F


def duplicates(rows, ids):
    """The cells off the diagonal whose pairs agree in any of these lists."""
    same = torch.zeros(rows, rows, dtype=torch.bool)
    for side in map(torch.as_tensor, ids):
        same |= side[:, None] == side
    return same.fill_diagonal_(False)


def clip(a, b, scale, row_weights=None, column_weights=None, ids=()):
    logits = (scale * a @ b.T).masked_fill(duplicates(len(a), ids), -torch.inf)
    target = torch.arange(len(a))
    total = 0
    for side, weights in ((logits, row_weights), (logits.T, column_weights)):
        terms = F.cross_entropy(side, target, reduction="none")
        total += terms.mean() if weights is None else (terms * weights).sum() / weights.sum()
    return total / 2


def kappa_weights(x, kappa):
    return (x @ x.mean(0) / kappa).exp().detach()


def siglip(a, b, scale, bias, ids=()):
    signs = 2 * torch.eye(len(a), dtype=a.dtype) - 1
    terms = -F.logsigmoid(signs * (scale * a @ b.T + bias))
    return terms[~duplicates(len(a), ids)].sum() / len(a)


def distillation(a, b, scale, teacher_a, teacher_b, teacher_scale):
    student, teacher = scale * a @ b.T, (teacher_scale * teacher_a @ teacher_b.T).detach()
    sides = (student, teacher), (student.T, teacher.T)
    return sum(F.cross_entropy(x, y.softmax(1)) for x, y in sides) / 2


def matryoshka(loss, vectors, widths):
    prefixes = [[x[:, :n] / x[:, :n].norm(dim=1, keepdim=True) for x in vectors] for n in widths]
    return sum(loss(*x) for x in [vectors, *prefixes]) / (1 + len(widths))


def infonce(a, b, negatives, counts, temperature, in_batch=True, mask=False, ids=None):
    owners = [*range(len(a)), *(row for row, count in enumerate(counts) for _ in range(count))]
    similarities, terms = a @ torch.cat([b, negatives]).T, []
    for row, line in enumerate(similarities):
        kept = [
            column
            for column, owner in enumerate(owners)
            if (in_batch or owner == row)
            and not (mask and line[column] > line[row] + 0.1)
            and not (ids and column != row and ids[column] == ids[row])
        ]
        terms.append((line[kept] / temperature).logsumexp(0) - line[row] / temperature)
    return torch.stack(terms).mean()


def online_contrastive(a, b, labels):
    distances = 1 - F.cosine_similarity(a, b)
    near, far = distances[labels == 1], distances[labels == 0]
    hard_far = far[far < (near.max() if len(near) > 1 else far.mean())]
    hard_near = near[near > (far.min() if len(far) > 1 else near.mean())]
    return hard_near.square().sum() + (0.5 - hard_far).relu().square().sum()


def unit_rows(rows, width, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, width, generator=generator, dtype=torch.float64)
    return F.normalize(x, dim=1).to(dtype).requires_grad_()
