"""Python may read the tensors that follow from constants, and the inputs declared constant."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import poros_py as poros
from poros_py.testing import check

ROWS = poros.Input(min=(1, 20), opt=(2, 20), max=(5, 20))


class Patches(torch.nn.Module):
    """Packs images of any size into one list of patches, as vision-language models do."""

    def __init__(self):
        super().__init__()
        self.positions = torch.nn.Embedding(16, 4)

    def forward(self, patches, grid):
        sizes = grid.tolist()
        columns = [torch.tensor(list(range(w)) * h, device=grid.device) for h, w in sizes]
        images = (patches + self.positions(torch.cat(columns))).split(grid.prod(1).tolist())
        return torch.stack([each.softmax(0).amax(0) for each in images])


def test_sizes_in_a_tensor_that_the_model_makes():
    def model(x):
        shapes = torch.tensor([[4, 4], [2, 2]], device=x.device)
        levels = x.split([h * w for h, w in shapes], 1)
        return [each.view(-1, h, w)[:, : h - 1] * 2 for each, (h, w) in zip(levels, shapes)]  # noqa: B905

    check(model, (ROWS,))


def test_masks_counts_and_writes_among_constants():
    def model(x):
        places = F.pad(torch.arange(6, device=x.device).view(2, 3), (0, 1), value=-1)
        places[0, 1] = 9
        places[1].mul_(2)
        kept = places[places >= 0]
        counts = torch.unique_consecutive(kept // 4, return_counts=True)[1]
        first = int(kept[1])
        repeated = x[:, : len(counts)].repeat_interleave(counts, 1)
        return x[:, kept] + first, repeated, x[:, torch.arange(20, device=x.device) < first] * 2

    check(model, (ROWS,))


@pytest.mark.parametrize("through", [lambda n: n, lambda n: n[:1], lambda n: n.view(1, 2).mT])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_constant_that_an_input_is_written_to_is_known_no_more(through, mode):
    def model(x):
        with mode():
            numbers = torch.tensor([2.0, 3.0], device=x.device)
            width = int(numbers[1])
            through(numbers).add_(x.sum())
            return x[:, :width] * (numbers * 2).sum()

    check(model, (ROWS,))


def test_a_loop_carries_a_constant_on():
    def model(x):
        start = torch.tensor(2, device=x.device)
        x = x[:, : int(start)]
        return torch.while_loop(lambda n, x: n < 5, lambda n, x: (n + 1, x * n), (start, x.clone()))

    check(model, (torch.randn(2, 4),))


def test_random_numbers_are_drawn_in_each_call():
    def model(x):
        size = torch.tensor([3], device=x.device)
        return x[:, : size.item()] * 2 + torch.rand_like(torch.ones(3, device=x.device))

    compiled, x = poros.compile(model, (torch.randn(2, 4),)), torch.randn(2, 4)
    assert not compiled(x).equal(compiled(x))


def test_a_constant_input_is_compiled_in_checked_and_saved(tmp_path):
    model, grid = Patches().eval(), torch.tensor([[2, 3], [4, 1]])
    with pytest.raises(poros.PorosError, match=r"poros.Input\(constant="):
        poros.compile(model, (torch.randn(10, 4), grid))
    compiled = check(model, (torch.randn(10, 4), poros.Input(constant=grid)))
    compiled.save(tmp_path / "model.poros")
    for each in (compiled, poros.load(tmp_path / "model.poros")):
        assert_close(each(x := torch.randn(10, 4), grid), model(x, grid))
        with pytest.raises(poros.PorosError, match=r"constant \[\[2, 3\], \[4, 1\]\].* input grid"):
            each(x, grid.flip(1))


def test_a_constant_input_with_a_range_takes_its_first_rows():
    model, grid = Patches().eval(), torch.tensor([[2, 3]] * 3)
    inputs = (
        poros.Input(min=(6, 4), opt=(12, 4), max=(18, 4)),
        poros.Input(constant=grid[:2], min=(1, 2), max=(3, 2)),
    )
    compiled = check(model, inputs)
    for count in (1, 2, 3):
        assert_close(compiled(x := torch.randn(6 * count, 4), grid[:count]), model(x, grid[:count]))
    with pytest.raises(poros.PorosError, match="the model needs"):
        compiled(torch.randn(13, 4), grid[:2])


def test_a_constant_as_text_and_as_an_array():
    def model(x, size):
        scales = {"2x3": 5.0}
        return x[: size.cpu().numpy().prod()] * scales.get(f"{size[0]}x{size[1]}", 1.0)

    check(model, (torch.randn(9), poros.Input(constant=torch.tensor([2, 3]))))


def test_a_known_mask_must_fit():
    given = (torch.randn(4), poros.Input(constant=torch.tensor([True, False])))
    with pytest.raises(poros.PorosError, match="does not fit"):
        poros.compile(lambda x, mask: x[mask] * 2, given, verify=False)


def test_other_values_leave_the_state_as_it_was():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x, count):
            return self.total.add_(x[: count.item()].sum()) * 1

    x, two = torch.ones(4), torch.tensor(2)
    compiled = poros.compile(Counter(), (x, poros.Input(constant=two)))
    with pytest.raises(poros.PorosError, match="differ from the constant 2"):
        compiled(x, two + 1)
    assert compiled(x, two) == 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda: poros.Input(constant=torch.ones(2)), "give integers"),
        (lambda: poros.Input(constant=[1, 2]), "give a torch.Tensor"),
        (lambda: poros.Input(constant=torch.tensor(1), example=torch.tensor(1)), "own example"),
        (lambda: poros.Input(min=(1,)), "give min and max"),
        (lambda: poros.Input(constant=torch.tensor([1]), max=(9,)), "9 shapes"),
        (lambda: poros.Input(constant=torch.tensor([1])), "writes to input count"),
    ],
)
def test_what_is_no_constant_is_refused(given, cause):
    with pytest.raises(poros.PorosError, match=cause):
        poros.compile(lambda x, count: x * count.add_(1).sum(), (torch.ones(2), given()))


STEPS = (
    lambda a, b, x: a[1:],
    lambda a, b, x: a.flip(0),
    lambda a, b, x: a.contiguous(),
    lambda a, b, x: a.detach(),
    lambda a, b, x: a.to(x),
    lambda a, b, x: a.double().float(),
    lambda a, b, x: a + b.sum(),
    lambda a, b, x: a.add_(b.sum()),
    lambda a, b, x: a[:1].mul_(2),
    lambda a, b, x: a[-1:].copy_(x[0, :1]),
    lambda a, b, x: a.sub_(x.shape[0]),
    lambda a, b, x: a[: x.shape[0]].neg_().sum().view(1),
    lambda a, b, x: a.masked_fill_(a > 3, 1),
    lambda a, b, x: a.split(3)[0],
)


@pytest.mark.parametrize("seed", range(6))
def test_random_views_of_constants_and_writes_to_them(seed):
    generator = random.Random(seed)
    steps = [(generator.choice(STEPS), generator.random(), generator.random()) for _ in range(12)]

    def model(x):
        values = [torch.arange(20.0, device=x.device), torch.ones(20, device=x.device)]
        sums = [x.sum() * values[0][2].item()]
        for step, *picks in steps:
            a, b = (values[int(pick * len(values))] for pick in picks)
            values.append(step(a, b, x) if a.shape[0] > 1 else a)
            sums += [each.sum() for each in values]
        return torch.stack(sums)

    compiled = poros.compile(model, (poros.Input(min=(2, 3), max=(3, 3)),), verify=False)
    for x in (torch.randn(2, 3), torch.randn(3, 3)):
        assert_close(compiled(x), model(x), atol=1e-3, rtol=1e-4)
