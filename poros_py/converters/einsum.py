"""Einsum as matmuls, since TensorRT's own layer takes two operands and rounds to TF32."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from poros_py.converters.matmul import matrix_product
from poros_py.network import Network, Size, Tensor, converter

aten = torch.ops.aten

Label = str | int
"""A letter, or for an axis under the ellipsis its place counted from the end."""


class Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def sizes(self, labels: list[Label]) -> list[Size]:
        known = dict(zip(self.labels, self.tensor.shape, strict=True))
        return [known.get(label, Size(1)) for label in labels]

    def arranged(self, *groups: list[Label]) -> Tensor:
        """The term with one axis for each group of labels; one that it lacks has size 1."""
        order = [
            self.labels.index(each) for group in groups for each in group if each in self.labels
        ]
        return self.tensor.permute(order).reshape([Size.product(self.sizes(g)) for g in groups])


@converter(aten.einsum.default)
def einsum(net: Network, equation: str, operands: list[Tensor], **_: Any) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        once = [
            letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha()
        ]
        right = "..." + "".join(sorted(once))
    wanted = _labels(right, net.result.ndim)
    texts = left.split(",")
    terms = [_term(x, _labels(text, x.ndim)) for x, text in zip(operands, texts, strict=True)]
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        needed = {*wanted, *(label for term in terms for label in term.labels)}
        result = _contracted(net, result, other, needed)
    return _summed(result, wanted).arranged(*([label] for label in wanted))


def _labels(text: str, rank: int) -> list[Label]:
    before, _, after = text.partition("...")
    return [*before, *range(len(before + after) - rank, 0), *after]


def _term(x: Tensor, labels: list[Label]) -> Term:
    """An operand without its axes of size 1, and with a repeated label's diagonal."""
    term = Term(x, labels)
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [axis for axis, each in enumerate(term.labels) if each == label]
            rest = [axis for axis, each in enumerate(term.labels) if each != label]
            size = term.tensor.shape[axes[0]]
            step = sum(Size.product([size] * power) for power in range(count))
            diagonal = term.tensor.permute(rest + axes).flatten(len(rest)).slice(-1, 0, size, step)
            term = Term(diagonal, [*(term.labels[axis] for axis in rest), label])
    kept = [label for label in term.labels if not term.sizes([label])[0].is_always(1)]
    return Term(term.tensor.reshape(term.sizes(kept)), kept)


def _summed(term: Term, needed: Collection[Label]) -> Term:
    x = term.tensor
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if axes:
        x = (x.widened() if x.dtype.is_floating_point else x.to(torch.int64)).sum(axes).to(x.dtype)
    return Term(x, [label for label in term.labels if label in needed])


def _contracted(net: Network, a: Term, b: Term, needed: set[Label]) -> Term:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    inner = [label for label in shared if label not in needed]
    batch = [label for label in shared if label in needed]
    rows, columns = ([each for each in term.labels if each not in shared] for term in (a, b))
    apart = [[label] for label in batch]
    first, second = a.arranged(*apart, rows, inner), b.arranged(*apart, inner, columns)
    product = matrix_product(net, first, second) if inner else first * second
    shape = [*product.shape[:-2], *a.sizes(rows), *b.sizes(columns)]
    return Term(product.reshape(shape), batch + rows + columns)
