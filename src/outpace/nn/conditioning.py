"""PyTorch modules for two kinds of observation: a set of entities, and a goal."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from outpace.data.normalize import field_width, input_size
from outpace.nn.distribution import MASKED_LOGIT
from outpace.nn.policy import NetworkSpec
from outpace_worker.spec import Field

_WIDTH, _HEADS = 64, 4
_GOAL_FEATURES = 128


class EntityEncoder(nn.Module):
    """Self-attention over the rows that are not padding, and then their mean.

    Neither the order of the rows nor the place of the padding changes the result.
    """

    def __init__(self, field: Field, context: int) -> None:
        super().__init__()
        self._rows, self._columns = field.shape
        self.entity, self.context = nn.Linear(self._columns, _WIDTH), nn.Linear(context, _WIDTH)
        self.embedding, self.output = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.attention = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))

    def forward(self, flat: Tensor, context: Tensor) -> Tensor:
        entities = flat.reshape(-1, self._rows, self._columns)
        is_present = (entities.abs().sum(2, keepdim=True) > 0).float()
        x = (self.entity(entities) + self.context(context).unsqueeze(1)).relu()
        x = layer_norm(self.embedding(x), (_WIDTH,))
        query, key, value = (
            layer(x).reshape(-1, self._rows, _HEADS, _WIDTH // _HEADS).transpose(1, 2)
            for layer in self.attention
        )
        scores = query @ key.transpose(2, 3) / math.sqrt(_WIDTH // _HEADS)
        scores = scores + MASKED_LOGIT * (1 - is_present).reshape(-1, 1, 1, self._rows)
        attended = (scores.softmax(3) @ value).transpose(1, 2).reshape(-1, self._rows, _WIDTH)
        x = (x + self.output(attended)).relu()
        mean: Tensor = (x * is_present).sum(1) / is_present.sum(1).clamp(min=1)
        return mean


class Conditioning(nn.Module):
    """Replaces each set of entities with its features, and adds features that a goal scales.

    Scaling lets the goal choose what the other inputs mean, as ML-Agents' hypernetwork does.
    The features keep their places, so `NetworkSpec.critic_only` still holds.
    """

    is_no_entity: Tensor
    is_seen: Tensor

    def __init__(self, network: NetworkSpec, features: int) -> None:
        super().__init__()
        spec, start = network.spec, 0
        self._entity_spans, self._goal_spans, encoders = [], [], []
        self._inputs, is_no_entity = input_size(spec), np.ones(features, np.float32)
        for field in spec.vectors * spec.frame_stack:
            span = slice(start, start := start + field_width(field))
            if field.is_entities:
                is_no_entity[span] = 0
                self._entity_spans.append(span)
                encoders.append(EntityEncoder(field, self._inputs))
            elif field.is_goal:
                self._goal_spans.append(span)
        is_seen = np.ones(features, np.float32)
        is_seen[network.critic_only] = 0
        self.register_buffer("is_no_entity", torch.from_numpy(is_no_entity), persistent=False)
        self.register_buffer("is_seen", torch.from_numpy(is_seen), persistent=False)
        self.entities = nn.ModuleList(encoders)
        if goal := sum(span.stop - span.start for span in self._goal_spans):
            self.scaled = nn.Linear(features + _WIDTH * len(encoders), _GOAL_FEATURES)
            self.scale = nn.Linear(goal, _GOAL_FEATURES)

    def forward(self, features: Tensor) -> Tensor:
        others = features * self.is_no_entity
        seen = others * self.is_seen
        added = [
            encoder(features[:, span], seen[:, : self._inputs])
            for encoder, span in zip(self.entities, self._entity_spans, strict=True)
        ]
        if self._goal_spans:
            goal = torch.cat([features[:, span] for span in self._goal_spans], dim=1)
            added.append(self.scaled(torch.cat([seen, *added], dim=1)) * self.scale(goal))
        return torch.cat([others, *added], dim=1)
