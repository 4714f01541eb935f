"""The gated delta rule in its plain form, which works on chunks of tokens in float32.

Each value head has a state S of (key_dim, value_dim). For each token, in this order:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    result = q @ S

q and k are (batch, length, key_heads, key_dim), and v is (batch, length, heads, value_dim), where
neighbouring heads share a key head. `log_decay` and `beta` are (batch, length, heads). A
`log_decay` of -inf empties the state, which is how a packed document starts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Returns the results in the shape of v, from an empty state. Backward saves only inputs."""
    return _forward(q, k, v, log_decay, beta)


def continue_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the results and the last state, for inference.

    The state is (batch, heads, key_dim, value_dim), in float32.
    """
    if v.size(1) > 1:
        chunks = _Chunks(q, k, v, log_decay, beta, state)
        return chunks.results().to(v.dtype), chunks.last_state
    q, k = (_for_each_head(x, v.size(2)).float().transpose(1, 2) for x in (q, k))
    state = state * log_decay[:, 0, :, None, None].exp()
    written = beta[:, 0, :, None, None] * (v.transpose(1, 2) - k @ state)
    state = torch.addcmul(state, k.mT, written)
    return (q @ state).transpose(1, 2).to(v.dtype), state


class _Chunks:
    """Runs the rule with matmuls within each chunk, and with a loop from chunk to chunk.

    Its tensors are (chunks, batch, heads, rows, columns). The rows are mostly a chunk's tokens.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None = None,
    ):
        batch, self._length, heads, value_dim = v.shape
        self._key_heads = k.size(2)
        self._size = min(CHUNK, self._length)
        self.q, self.k = (self._cut(_for_each_head(x, heads)) for x in (q, k))
        self.v, self.beta = self._cut(v), self._cut(beta[..., None])
        log_decay = self._cut(log_decay[..., None])

        # Each span's logarithms are summed anew. Differences of running sums would lose digits
        # after a strong decay, and be NaN after a document's start.
        spans = log_decay.expand(*log_decay.shape[:-1], self._size).tril(-1).cumsum(-2)
        self.decay = spans.exp().tril()
        """Row i and column j say how much of token j's write is left at token i."""
        self.since_start = log_decay.cumsum(-2).exp()
        self.until_end = self.decay[..., -1, :, None]
        self.whole_decay = self.since_start[..., -1:, :]

        # What a token writes depends on the chunk's earlier writes, by a triangular system.
        self.overlaps = (self.k @ self.k.mT * self.decay).tril(-1)
        self.scores = self.q @ self.k.mT * self.decay
        self.inverse = _inverse_of_one_plus(self.beta * self.overlaps)
        self.erasing = self.inverse @ (self.beta * self.since_start * self.k)
        self.lasting_keys = self.until_end * self.k
        if state is None:
            state = self.v.new_zeros(batch, heads, k.size(-1), value_dim)
        self.states, self.written, self.last_state = self._scan(state)

    def _scan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the state before each chunk, what each token writes, and the last state."""
        states, written = [], []
        values = self.inverse @ (self.beta * self.v)
        for own, erasing, keys, decay in zip(
            values, self.erasing, self.lasting_keys, self.whole_decay, strict=True
        ):
            states.append(state)
            written.append(own - erasing @ state)
            state = torch.addcmul(keys.mT @ written[-1], decay, state)
        return torch.stack(states), torch.stack(written), state

    def results(self) -> Tensor:
        return self._joined(self.since_start * (self.q @ self.states) + self.scores @ self.written)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """Returns the gradients of q, k, v, `log_decay` and `beta`, given that of the results."""
        grad = self._cut(grad)
        grad_next_states, grad_written = self._scan_back(grad)
        grad_solved = self.inverse.mT @ grad_written
        grad_v = self.beta * grad_solved
        grad_system = -grad_solved @ self.written.mT
        grad_scores = grad @ self.written.mT
        grad_overlaps = (self.beta * grad_system).tril(-1)
        errors = self.v - self.since_start * (self.k @ self.states)
        grad_beta = _row_dots(grad_solved, errors) + _row_dots(grad_system, self.overlaps)

        # q and k read the chunk's first state, and k writes to the next chunk's.
        q_reading = self.since_start * (grad @ self.states.mT)
        k_reading = -self.since_start * (grad_v @ self.states.mT)
        k_writing = self.until_end * (self.written @ grad_next_states.mT)
        grad_qk, grad_kk = grad_scores * self.decay, grad_overlaps * self.decay
        grad_q = q_reading + grad_qk @ self.k
        grad_k = k_reading + k_writing + grad_qk.mT @ self.q + (grad_kk + grad_kk.mT) @ self.k

        # A token's decay is a factor of each path that begins before it and ends at or after it.
        within = grad_scores * self.scores + grad_overlaps * self.overlaps
        from_start = _row_dots(self.q, q_reading) + _row_dots(self.k, k_reading)
        to_end = _row_dots(self.k, k_writing).mT
        through = self.whole_decay * (self.states * grad_next_states).sum((-2, -1), keepdim=True)
        begun_before = (_sums_from(within) + to_end).tril(-1).sum(-1, keepdim=True)
        grad_decay = begun_before + _sums_from(from_start) + through

        shared = (self._joined(x).unflatten(2, (self._key_heads, -1)) for x in (grad_q, grad_k))
        of_gates = (self._joined(x)[..., 0] for x in (grad_decay, grad_beta))
        return [*(each.sum(3) for each in shared), self._joined(grad_v), *of_gates]

    def _scan_back(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the state after each chunk, and of what each token writes."""
        by_scores = self.scores.mT @ grad
        by_reading = (self.since_start * self.q).mT @ grad
        grad_state = torch.zeros_like(self.last_state)
        grad_states, grad_written = [], []
        for n in reversed(range(len(grad))):
            grad_states.append(grad_state)
            grad_written.append(by_scores[n] + self.lasting_keys[n] @ grad_state)
            direct = torch.addcmul(by_reading[n], self.whole_decay[n], grad_state)
            grad_state = direct - self.erasing[n].mT @ grad_written[-1]
        return torch.stack(grad_states[::-1]), torch.stack(grad_written[::-1])

    def _cut(self, x: Tensor) -> Tensor:
        """Cuts (batch, length, heads, width) into chunks. Padding neither decays nor writes."""
        padded = F.pad(x.float(), (0, 0, 0, 0, 0, -self._length % self._size))
        return padded.unflatten(1, (-1, self._size)).permute(1, 0, 3, 2, 4).contiguous()

    def _joined(self, x: Tensor) -> Tensor:
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self._length]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeats each key head of (batch, length, key_heads, dim) for the heads that share it."""
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.size(2), -1).flatten(2, 3)


def _inverse_of_one_plus(lower: Tensor) -> Tensor:
    """Inverts the identity plus strictly lower triangular matrices, (..., size, size).

    Each round joins neighbouring diagonal blocks, whose inverses are known, into one twice as wide.
    """
    size = lower.size(-1)
    places = torch.arange(size, device=lower.device)
    inverse = torch.eye(size, device=lower.device).expand_as(lower)
    for level in range((size - 1).bit_length()):
        blocks = places // 2**level
        between = lower * ((blocks[:, None] == blocks + 1) & (blocks % 2 == 0))
        inverse = inverse - (inverse @ between @ inverse if level else between)
    return inverse


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _sums_from(x: Tensor) -> Tensor:
    """Adds all later rows to each row."""
    return x.flip(-2).cumsum(-2).flip(-2)


# These are custom operators so that the compiler does not unroll their loops.
@torch.library.custom_op("maester::delta_rule", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    return _like(v, _Chunks(q, k, v, log_decay, beta).results())


@torch.library.custom_op("maester::delta_rule_backward", mutates_args=())
def _backward(inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    return list(map(_like, inputs, _Chunks(*inputs).gradients(grad)))


def _like(model: Tensor, x: Tensor) -> Tensor:
    """Copies x into the precision of `model`, with the strides that the compiler was promised."""
    return x.to(model.dtype, memory_format=torch.contiguous_format, copy=True)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(_backward(list(ctx.saved_tensors), grad))


_forward.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
_backward.register_fake(lambda inputs, _: [x.new_empty(x.shape) for x in inputs])
_forward.register_autograd(_differentiate, setup_context=_save)
