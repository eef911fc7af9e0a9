"""Each op that Poros converts, and TorchScript's list and scalar ops, on sizes that vary."""
# ruff: noqa: E501

import pytest
import torch

import poros_py as poros
from poros_py.frontends.torchscript import load_script
from poros_py.testing import assert_matches

HEADER = """
def f(x):
    n = x.size(0)
    v = x.reshape(n, 2, 3)
    p = x.reshape(n, 1, 2, 3)
    q = x.reshape(n, 1, 1, 2, 3)
    u = x.sigmoid()
    i = (u * 2.9).long()
    k = torch.arange(6.0).cos()
    w = torch.arange(24.0).sin().reshape(4, 6)
"""
GROUPS = {
    "scalars": """
        n + 2, n - 9, n * 3, n / 2, n // 2, (n - 9) // 2, (n - 9) % 4, -n, abs(2 - n), n ** 2,
        n * 0.7, n * 0.7 // 0.5, (n - 9) * 0.5 % 2, int(n * 1.5), int(n * -1.5), float(n), bool(n - 2),
        torch.sqrt(n), torch.floor(n / 3), torch.ceil(n / 3), torch.log(n), round(n * 0.5), 2.0 ** n,
        min(n, 3), max(n, 3), max([n, 3, 1]), n > 2, n >= 3, n < 3, n <= 2, n == 2, n != 2,
        not n > 2, (n > 2) & (n < 5), (n > 4) | (n < 3), (n > 2) ^ (n > 4), int(n > 2),
        torch.ops.aten.__round_to_zero_floordiv(n - 9, 2), len(x), x.numel(), x.dim(), sum([n, 2]),
        int(x.argmax()), float(x.max()), bool(x[0, 0] > 0), x.select(1, i[0, 0]),
        x.dtype == torch.float32, x.is_floating_point(), x.equal(x), x.size() == [3, 6]
    """,
    "lists": """
        list(x.shape), x.shape[::-1], x.shape[1:] + [n], [n] * 2, n in [2, 3], [n, 2].count(2),
        [2, 7].index(7), torch.tensor([[n, 2]]), torch.tensor(n / 2), torch.tensor([0.5, 2.0]),
        torch._shape_as_tensor(x), torch.stack(x.unbind(0)[1:]), torch.cat(x.unbind(0)[::-1]),
        x.unbind(0)[-1], x.unbind(1), x.split(4, 1), x.split([1, 5], 1), x.split([1, n - 1]),
        x.split_with_sizes([2, 4], 1), x.chunk(2, 1), torch.meshgrid([x[:, 0], k], indexing="ij"),
        torch.vstack([x, w]), edited(x, n)
    """,
    "pointwise": """
        x.abs(), u.acos(), (u + 1).acosh(), u.asin(), x.asinh(), x.atan(), u.atanh(), x.ceil(),
        x.clamp(-0.5, 0.5), x.clamp_max(0), x.clamp_min(0), x.cos(), x.cosh(), x.erf(), x.exp(),
        x.floor(), u.log(), u.log10(), u.log2(), -x, u.pow(n), u.reciprocal(), x.remainder(0.7),
        x.round(), torch.rsub(x, 1), x.sin(), x.sinh(), u.sqrt(), u.tan(), x.tanh(), x / u, x * k,
        x + k, x - k, x == 0, x != 0, x > 0, x >= 0, x < 0, x <= 0, i & 1, i | 1, i ^ 1,
        i.bitwise_and(1), i.bitwise_or(1), i.bitwise_xor(1), i.bitwise_not(), x.to(torch.int32),
        torch.relu(x), torch.ops.aten.relu6(x), torch.ops.aten.elu(x), torch.ops.aten.gelu(x),
        torch.ops.aten.silu(x), torch.ops.aten.hardtanh(x), torch.ops.aten.leaky_relu(x),
        x.prelu(k), x.masked_fill(x > 0, 2.0), x.clone().add_(1).sub_(k).mul_(2).div_(3).tanh_(),
        torch.ops.aten.hardtanh_(torch.ops.aten.relu6_(x.clone().relu_()).sigmoid_()),
        torch.dropout(x, 0.5, False), torch.dropout_(x.clone(), 0.5, False), x.detach(),
        torch.feature_dropout(v, 0.5, False), torch.feature_alpha_dropout(v, 0.5, False)
    """,
    "movement": """
        x.t().contiguous(), v.transpose(0, 2), v.permute(2, 0, 1), v.flatten(1), x.view(-1, 3),
        p.squeeze(1), x.unsqueeze(1), k.expand(n, 6), k.expand_as(x), x.repeat(2, n), x.roll(1, 0),
        x[1:], x[-1], x.narrow(1, 1, 2), x.gather(1, i), x.scatter(1, i[:, :1], u), w[i],
        x.index_put([i[:1, 0] * 0], k), torch.embedding(w, i), torch.constant_pad_nd(x, [1, 2]),
        torch.pixel_shuffle(p.repeat(1, 4, 1, 1), 2), torch.ones(n), torch.zeros([n, 2]),
        torch.full([n], 2), torch.full_like(x, 3), torch.zeros_like(i), torch.arange(n),
        torch.linspace(0, 1, 5), torch.ops.aten.reflection_pad1d(v, [1, 2]),
        torch.ops.aten.reflection_pad2d(p, [1, 2, 0, 1]), torch.ops.aten.replication_pad1d(v, [1, 2]),
        torch.ops.aten.replication_pad2d(p, [1, 2, 0, 1]),
        torch.ops.aten.replication_pad3d(q, [1, 2, 0, 1, 1, 0])
    """,
    "reductions": """
        x.sum(0), x.mean(), u.prod(1), x.max(1), x.min(), x.argmax(0), x.argmin(1), x.topk(2),
        x.softmax(0), torch.ops.aten.norm(x, 2, [1]), torch.frobenius_norm(x, [0, 1]), x @ w.t(),
        torch.addmm(k[:4], x, w.t()), v.bmm(v.transpose(1, 2)), torch.einsum("nc,dc->nd", x, w),
        torch.ops.aten.linear(x, w), torch.layer_norm(x, [6]), torch.group_norm(v, 2),
        torch.batch_norm(x, k, k, k, k.exp(), False, 0.1, 1e-5, True),
        torch.instance_norm(v, None, None, None, None, True, 0.1, 1e-5, True)
    """,
    "windows": """
        torch.conv1d(v, w.view(4, 2, 3)), torch.conv2d(p, w.view(4, 1, 2, 3)),
        torch.conv3d(q, w.view(4, 1, 1, 2, 3)), torch.avg_pool1d(v, 2), torch.max_pool1d(v, 2),
        torch._convolution(v, w.view(4, 2, 3), None, [1], [1], [1], False, [0], 1, False, False, True, True),
        torch.ops.aten.avg_pool2d(p, 2), torch.ops.aten.avg_pool3d(q, [1, 2, 2]), torch.max_pool2d(p, 2),
        torch.max_pool3d(q, [1, 2, 2]), torch.adaptive_avg_pool1d(v, 2),
        torch.ops.aten.adaptive_avg_pool2d(p, 1), torch.ops.aten.adaptive_max_pool2d(p, 1),
        torch.ops.aten.upsample_nearest1d(v, [5]), torch.ops.aten.upsample_nearest2d(p, [3, 5]),
        torch.ops.aten.upsample_nearest3d(q, [2, 3, 5]), torch.ops.aten.upsample_linear1d(v, [5], True),
        torch.ops.aten.upsample_bilinear2d(p, [3, 5], False),
        torch.ops.aten.upsample_trilinear3d(q, [2, 3, 5], False)
    """,
    "recurrent": """
        torch.lstm_cell(x, [x[:, :1], u[:, :1]], w, w[:, :1]),
        torch.lstm(x[None], [x[None, :, :1], u[None, :, :1]], [w, w[:, :1]], False, 1, 0.0, False, False, False)
    """,
}  # fmt: skip
EDITED = """
def edited(x, n: int):
    sizes = [n]
    sizes.append(4)
    sizes.extend([5, 6])
    sizes.insert(0, 9)
    sizes[2] = sizes.pop()
    del sizes[-1]
    sizes.reverse()
    named = {"x": x}
    named["y"] = named.get("z", x + 1)
    return sizes, list(named.keys()), named.pop("y"), len(named), "x" in named
"""


def scripted(group):
    return torch.jit.CompilationUnit(f"{EDITED}{HEADER}    return ({GROUPS[group].strip()})\n").f


@pytest.mark.parametrize("group", GROUPS)
def test_ops_match_torchscript_at_every_size(group):
    model = scripted(group)
    compiled = poros.compile(model, (poros.Input(min=(2, 6), opt=(3, 6), max=(12, 6)),))
    reference = load_script(model).reference
    for rows in (2, 5, 11):
        x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(rows))
        assert_matches(compiled(x), reference(x))
    if group != "scalars":  # Some of those are read from data.
        assert not compiled.report.fallbacks
