"""Quantiles, covariances and histograms, in simpler ops that look at no value on the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from poros_py.network.registry import decomposition

aten = torch.ops.aten

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "lower": torch.floor,
    "higher": torch.ceil,
    "nearest": torch.round,
}


@decomposition(aten.nanquantile.default, aten.nanquantile.scalar)
def nanquantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    rows = x.flatten() if dim is None or x.ndim == 0 else x.movedim(dim, -1)
    values = rows.sort().values
    last = ((~rows.isnan()).sum(-1, keepdim=True) - 1).clamp(min=0).to(x.dtype)
    ranks = last * (q.flatten() if isinstance(q, Tensor) else q)
    if interpolation in _ROUNDINGS:
        found = values.gather(-1, _ROUNDINGS[interpolation](ranks).long())
    else:
        below, above = (values.gather(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
        found = (
            below.lerp(above, 0.5)
            if interpolation == "midpoint"
            else below.lerp(above, ranks.frac())
        )
    levels = q.shape if isinstance(q, Tensor) else ()
    return found.movedim(-1, 0).reshape((*levels, *x.sum(dim, keepdim).shape))


@decomposition(aten.quantile.default, aten.quantile.scalar)
def quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    found = nanquantile(x, q, dim, keepdim, interpolation=interpolation)
    return found.masked_fill(x.isnan().sum(dim, keepdim) > 0, torch.nan)


@decomposition(aten.cov.default)
def cov(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = x if x.ndim == 2 else x.reshape(1, -1)
    weights = torch.ones_like(rows[0]) if fweights is None else fweights
    weights = weights if aweights is None else weights * aweights
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).squeeze()


@decomposition(aten.corrcoef.default)
def corrcoef(x: Tensor) -> Tensor:
    covariance = cov(x)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _span(x: Tensor, ends: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The ends given, or else the data's own, moved apart if they meet."""
    low, high = x.aminmax() if ends is None else (x.new_full((), end) for end in ends)
    return torch.where(low == high, low - margin, low), torch.where(
        low == high, high + margin, high
    )


@decomposition(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = x.reshape(-1, 1)
    low, high = _span(x, None if min == max else (min, max), margin=1)
    places = ((values - low) * bins / (high - low)).float().floor().clamp(max=bins - 1)
    counted = (places == torch.arange(bins)) & (values >= low) & (values <= high)
    return counted.sum(0).to(x.dtype)


@decomposition(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(
    x: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    points = x.reshape(-1, 1)
    edges = bins if isinstance(bins, Tensor) else bin_edges(points, [bins], range=range)[0]
    return counts_between(points, [edges], weight=weight, density=density), edges


@decomposition(aten._histogramdd_bin_edges.default)
def bin_edges(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: object
) -> list[Tensor]:
    edges = []
    for axis, count in enumerate(bins):
        low, high = _span(x[..., axis], range[2 * axis : 2 * axis + 2] if range else None, 0.5)
        edges.append(torch.linspace(low, high, count + 1, dtype=x.dtype))
    return edges


@decomposition(aten._histogramdd_from_bin_cts.default)
def counts_in_even_bins(
    x: Tensor,
    bins: Sequence[int],
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    return counts_between(x, bin_edges(x, bins, range=range), weight=weight, density=density)


@decomposition(aten._histogramdd_from_bin_tensors.default)
def counts_between(
    x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """A histogram over the given edges.

    Each point's weight gains an axis for each coordinate, and is kept in its own bin alone.
    """
    points = x.reshape(-1, len(bins))
    shares = torch.ones_like(points[:, 0]) if weight is None else weight.flatten()
    volumes = x.new_ones(())
    for axis, edges in enumerate(bins):
        values = points[:, axis].reshape([-1] + [1] * (axis + 1))
        count = edges.shape[0] - 1
        # By search, as in PyTorch, which also takes edges that are out of order.
        place = (torch.searchsorted(edges, values, right=True) - 1).clamp(max=count - 1)
        inside = (values >= edges[0]) & (values <= edges[-1]) & (place == torch.arange(count))
        shares = torch.where(inside, shares[..., None], 0)
        volumes = volumes[..., None] * (edges[1:] - edges[:-1])
    counts = shares.sum(0)
    return counts / counts.sum() / volumes if density else counts
