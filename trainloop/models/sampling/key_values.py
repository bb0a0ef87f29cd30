"""The keys and values of answers in the making. Those of a prompt are kept once, for all of its answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.models.fast.batch import to_device

FIRST_CAPACITY = 32  # tokens of an answer; it doubles when they are used up


class KeyValues:
    """The attention layers store the prompts' in it, and then let it attend for one new token of each answer.

    Answers that are still running are its first rows. Each also has a fixed seat beside its prompt.
    """

    def __init__(self, places: list[np.ndarray], answers_per_prompt: int, device: torch.device) -> None:
        """`places` says where each prompt's tokens are in the pack."""
        self.device = device
        self.answers_per_prompt = answers_per_prompt
        lengths = np.array([len(place) for place in places])
        padded = [np.pad(place, (lengths.max() - len(place), 0), mode="edge") for place in places]
        self.places = to_device(np.stack(padded), device)
        self.is_padding = to_device(np.arange(lengths.max()) < (lengths.max() - lengths)[:, None], device)
        self.seats = torch.arange(len(places) * answers_per_prompt, device=device)
        self.length = 0  # of the answers, with the token that is being run
        self.of_prompts: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each (prompts, heads, tokens, width)
        self.of_answers: dict[nn.Module, list[Tensor]] = {}  # each (answers, heads, capacity, width)

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        def by_prompt(tensor: Tensor) -> Tensor:
            return tensor[0][:, self.places].transpose(0, 1).to(value.dtype).contiguous()

        self.of_prompts[layer] = (by_prompt(key), by_prompt(value))

    def keep(self, rows: list[int]) -> None:
        """These rows go on, in this order. Only those that change their place are copied."""
        self.seats = self.seats[to_device(np.array(rows), self.device)]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves:
            new, old = to_device(np.array(moves), self.device).unbind(1)
            for tensors in self.of_answers.values():
                for tensor in tensors:
                    tensor[new, :, : self.length] = tensor[old, :, : self.length]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Takes (1, heads, answers, width) and returns (1, answers, heads, width)."""
        prompt_keys, prompt_values = self.of_prompts[layer]
        keys, values = self._extended(layer, key, value)
        query = query[0].transpose(0, 1) * (options.get("scaling") or query.shape[-1] ** -0.5)
        query = query.to(value.dtype).unflatten(1, (key.shape[1], -1))  # the heads that share a key go together

        on_prompt = self._by_answer(self._by_prompt(query) @ prompt_keys.mT)
        scores = torch.cat([on_prompt, query @ keys.mT], dim=-1).float()
        if cap := options.get("softcap"):
            scores = torch.tanh(scores / cap) * cap
        scores.masked_fill_(self._hidden(options.get("sliding_window"))[:, None, None], -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        to_prompt, to_answer = weights.split([on_prompt.shape[-1], self.length], dim=-1)
        attended = self._by_answer(self._by_prompt(to_prompt) @ prompt_values) + to_answer @ values
        return attended.flatten(1, 2)[None]

    def _extended(self, layer: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """The running answers' keys and values, with the new ones."""
        new = [tensor[0].transpose(0, 1) for tensor in (key, value)]
        rows = len(self.seats)
        if layer not in self.of_answers:
            self.of_answers[layer] = [value.new_empty(*each.shape[:2], FIRST_CAPACITY, each.shape[2]) for each in new]
        stored = self.of_answers[layer]
        for index in range(2):
            if stored[index].shape[2] < self.length:
                stored[index] = torch.cat([stored[index][:rows], torch.empty_like(stored[index][:rows])], dim=2)
            stored[index][:rows, :, self.length - 1] = new[index]
        return [tensor[:rows, :, : self.length] for tensor in stored]

    def _hidden(self, window: int | None) -> Tensor:
        """(answers, keys): padding, and what lies beyond the window."""
        hidden = nn.functional.pad(self.is_padding[self.seats // self.answers_per_prompt], (0, self.length))
        if window:
            hidden[:, :-window] = True
        return hidden

    def _by_prompt(self, tensor: Tensor) -> Tensor:
        """From (answers, key heads, sharing heads, n) to (prompts, key heads, answers x sharing heads, n)."""
        seated = tensor.new_zeros(len(self.places) * self.answers_per_prompt, *tensor.shape[1:])
        seated[self.seats] = tensor
        return seated.unflatten(0, (len(self.places), -1)).transpose(1, 2).flatten(2, 3)

    def _by_answer(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (self.answers_per_prompt, -1)).transpose(1, 2).flatten(0, 1)[self.seats]
