"""A gated delta net layer in plain torch, a token at a time. kv/state_layout.py describes its state."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from foretype.kernels.backend import Span
from foretype.kernels.torch_model import TorchModel
from foretype.kv.state_layout import JOURNAL_LINES, JOURNAL_TOKENS, TOKEN_LINES

_LENGTH_EPS = 1e-6


class DeltaNetLayer:
    def __init__(self, model: TorchModel, lines: Tensor, layer: int) -> None:
        """`lines` is the pool, as [blocks, lines, words]."""
        assert model.config.delta_net
        self._net, self._layout, self._lines = model.config.delta_net, model.states, lines
        self._norm, self._eps = model.weights[f"{layer}.delta_norm"], model.config.norm_eps
        self._convolution = self._by_head(model.weights[f"{layer}.convolution"].view(self._net.taps, -1))
        self._rate, self._bias = model.weights[f"{layer}.decay"].chunk(2)
        units = model.config.index_in_cache(layer) * self._net.value_heads + torch.arange(self._net.value_heads)
        self._state_lines = units[:, None] * self._layout.head_lines + torch.arange(self._layout.head_lines)
        journals = self._layout.first_journal_line + units[:, None] * JOURNAL_LINES
        self._journal_lines = journals + torch.arange(JOURNAL_LINES)

    def run(self, span: Span, inputs: Tensor, rates: Tensor) -> Tensor:
        """Gives what the span's rows read: [rows, heads * value_dim]."""
        net, state = self._net, span.state_step
        stored = self._lines[self._places(span.state_blocks, self._state_lines)]  # [heads, lines, words]
        if not state.settled:
            stored.zero_()
        matrix, window = stored[:, : net.key_dim], stored[:, net.key_dim :].unflatten(1, (-1, TOKEN_LINES))
        journal = self._lines[self._places(span.state_blocks, self._journal_lines)]
        journaled_inputs = journal[:, :-1].unflatten(1, (-1, TOKEN_LINES))
        journaled_rates = journal[:, -1, : 2 * JOURNAL_TOKENS].unflatten(1, (-1, 2))

        new_inputs, new_rates = self._by_head(inputs.float()), rates.float().unflatten(1, (2, -1)).mT
        read = []
        for position in range(state.settled, span.start + len(span.tokens)):
            entry, row = position % JOURNAL_TOKENS, position - span.start
            token = journaled_inputs[:, entry] if row < 0 else new_inputs[:, row]  # [heads, 3, words]
            token_rates = journaled_rates[:, entry] if row < 0 else new_rates[row]  # [heads, 2]
            if row >= 0 and position >= state.settles:
                journaled_inputs[:, entry], journaled_rates[:, entry] = token, token_rates
            seen = torch.cat([window, token[:, None]], dim=1)
            window = seen[:, 1:]
            matrix, result = self._update(matrix, functional.silu((seen * self._convolution).sum(1)), token_rates)
            read.append(result)
            for blocks in (position + 1 == state.settles and span.state_blocks, state.saves.get(position + 1)):
                if blocks:
                    self._lines[self._places(blocks, self._state_lines)] = torch.cat([matrix, window.flatten(1, 2)], 1)
        self._lines[self._places(span.state_blocks, self._journal_lines)] = journal
        rows = torch.stack(read[span.start - state.settled :])[..., : net.value_dim]
        return functional.rms_norm(rows, (net.value_dim,), self._norm, self._eps).flatten(1).to(inputs.dtype)

    def _update(self, matrix: Tensor, mixed: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix fades, and what it holds under the key moves towards the value. Then the query reads it."""
        key_dim = self._net.key_dim
        query, key, value = mixed.unbind(1)
        query, key = (
            x[:, :key_dim, None] * (x.square().sum(1) + _LENGTH_EPS).rsqrt()[:, None, None] for x in (query, key)
        )
        matrix = matrix * (self._rate * functional.softplus(rates[:, 1] + self._bias)).exp()[:, None, None]
        change = (value - (matrix * key).sum(1)) * rates[:, :1].sigmoid()
        matrix = matrix + key * change[:, None]
        return matrix, (matrix * query).sum(1) * key_dim**-0.5

    def _by_head(self, channels: Tensor) -> Tensor:
        """From [rows, channels] to [value heads, rows, 3, words]."""
        net = self._net
        queries, keys, values = channels.split([net.key_width, net.key_width, net.value_width], dim=1)
        repeats = net.value_heads // net.key_heads
        parts = [each.unflatten(1, (net.key_heads, -1)).repeat_interleave(repeats, dim=1) for each in (queries, keys)]
        parts.append(values.unflatten(1, (net.value_heads, -1)))
        padded = [functional.pad(each, (0, self._layout.line_words - each.shape[2])) for each in parts]
        return torch.stack(padded, dim=2).transpose(0, 1)

    def _places(self, blocks: Sequence[int], lines: Tensor) -> tuple[Tensor, Tensor]:
        return torch.tensor(blocks)[lines // self._layout.block_lines], lines % self._layout.block_lines
